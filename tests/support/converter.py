"""llama.cpp's converters, run in this process so that PyTorch starts only once."""

import logging
import runpy
import sys
from collections import ChainMap
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from functools import cache
from types import SimpleNamespace
from unittest import mock

from support import llama_cpp

# The converters need the `gguf` package that lies beside them, which is newer than the installed one.
_PACKAGES = ("gguf", "conversion")
_their_modules = {}
_NEED_A_TOKENIZER = {"set_vocab", "_get_suppress_tokens"}


def convert_model(folder, output, *flags, with_vocabulary=False, stubs=None):
    """convert_hf_to_gguf.py, to F32 unless `flags` say otherwise. Without the vocabulary it needs no tokenizer.

    `stubs` replace methods of the converter's class.
    """
    with _their_packages(), ExitStack() as patches:
        script = _script()
        find_class = script["get_model_class"]

        def isolated_class(*args, **kwargs):
            original = find_class(*args, **kwargs)
            inner = [kind for kind in vars(original).values() if isinstance(kind, type)]
            for kind in {parent for one in (original, *inner) for parent in one.__mro__}:
                for method in () if with_vocabulary else vars(kind).keys() & _NEED_A_TOKENIZER:
                    patches.enter_context(mock.patch.object(kind, method, return_value=None))
            # The converter keeps options and tensors on the class, so each run gets a class of its own.
            state = ChainMap(*map(vars, original.__mro__)).items()
            fields = {name: copy(one) for name, one in state if isinstance(one, dict | list) and name[:2] != "__"}
            return type(original.__name__, (original,), {"model_arch": original.model_arch, **fields, **(stubs or {})})

        # It reads config.json itself then. transformers would drop old fields, such as GPT-NeoX's `rotary_pct`.
        with mock.patch("transformers.AutoConfig.from_pretrained", side_effect=ValueError):
            fields = script["ModelBase"].load_hparams(folder, False)
        patches.enter_context(
            mock.patch.object(script["ModelBase"], "load_hparams", staticmethod(lambda *_, **__: deepcopy(fields)))
        )
        # Some architectures write their own names over those of all others.
        patches.enter_context(mock.patch.dict(script["gguf"].TensorNameMap.block_mappings_cfg))
        if not with_vocabulary:  # ZAYA's class counts its tokens before anything else
            counted = SimpleNamespace(vocab_size=fields.get("vocab_size"))
            patches.enter_context(mock.patch.object(script["gguf"], "LlamaHfVocab", return_value=counted))
        patches.enter_context(mock.patch.dict(script["main"].__globals__, get_model_class=isolated_class))
        patches.enter_context(_arguments(folder, "--outfile", output, "--outtype", "f32", "--no-lazy", *flags))
        script["main"]()
    return output


def architectures():
    """Every value of `general.architecture` that llama.cpp knows for a main file."""
    with _their_packages():
        return set(_script()["gguf"].MODEL_ARCH_NAMES.values()) - {"clip"}


def arrangers():
    """By the name of a model's class: its architecture, and the nearest class of the converter that moves weights."""
    with _their_packages():
        script, found = _script(), {}
        sys.modules["conversion"].load_all_models()
        for name, kind in script["ModelBase"]._model_classes[script["ModelType"].TEXT].items():
            arranger = next(parent for parent in kind.__mro__ if "modify_tensors" in vars(parent))
            found[name] = script["gguf"].MODEL_ARCH_NAMES[kind.model_arch], arranger.__name__
        return found


def convert_adapter(adapter_folder, base_folder, output):
    """convert_lora_to_gguf.py, to F32."""
    with _their_packages() as source, _arguments(adapter_folder, "--base", base_folder, "--outfile", output):
        runpy.run_path(str(source / "convert_lora_to_gguf.py"), run_name="__main__")
    return output


@cache
def _script():
    return runpy.run_path(str(llama_cpp.source_folder() / "convert_hf_to_gguf.py"))


def _arguments(*arguments):
    return mock.patch.object(sys, "argv", ["converter", *map(str, arguments)])


def _take_modules():
    names = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def _their_packages():
    source = llama_cpp.source_folder()
    ours = _take_modules()
    sys.modules.update(_their_modules)
    try:
        with (
            mock.patch.object(sys, "path", [str(source / "gguf-py"), str(source), *sys.path]),
            mock.patch.object(logging, "basicConfig"),
        ):
            yield source
    finally:
        _their_modules.update(_take_modules())
        sys.modules.update(ours)
