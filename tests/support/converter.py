"""llama.cpp's converters, run in this process so that PyTorch starts only once."""

import json
import logging
import runpy
import sys
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from unittest import mock

from support import llama_cpp

# The converters need the `gguf` package that lies beside them, which is newer than the installed one.
_PACKAGES = ("gguf", "conversion")
_their_modules = {}


def convert_model(folder, output, *flags, with_vocabulary=False, stubs=None):
    """convert_hf_to_gguf.py, to F32 unless `flags` say otherwise. Without the vocabulary it needs no tokenizer.

    `stubs` replace methods of the converter's class.
    """
    with _their_packages() as source, ExitStack() as patches:
        script = runpy.run_path(str(source / "convert_hf_to_gguf.py"))
        find_class = script["get_model_class"]

        def isolated_class(*args, **kwargs):
            original = find_class(*args, **kwargs)
            if not with_vocabulary:
                for kind in _with_subclasses(script["ModelBase"]):
                    if "set_vocab" in vars(kind):
                        patches.enter_context(mock.patch.object(kind, "set_vocab"))
            # The converter keeps some options on the class, so each run gets a class of its own.
            return type(original.__name__, (original,), {"model_arch": original.model_arch, **(stubs or {})})

        # transformers drops or renames old fields that the converter still reads, such as GPT-NeoX's `rotary_pct`.
        fields = script["ModelBase"].load_hparams(folder, False) | json.loads((folder / "config.json").read_text())
        patches.enter_context(
            mock.patch.object(script["ModelBase"], "load_hparams", side_effect=lambda *_, **__: deepcopy(fields))
        )
        patches.enter_context(mock.patch.dict(script["main"].__globals__, get_model_class=isolated_class))
        patches.enter_context(_arguments(folder, "--outfile", output, "--outtype", "f32", "--no-lazy", *flags))
        script["main"]()
    return output


def convert_adapter(adapter_folder, base_folder, output):
    """convert_lora_to_gguf.py, to F32."""
    with _their_packages() as source, _arguments(adapter_folder, "--base", base_folder, "--outfile", output):
        runpy.run_path(str(source / "convert_lora_to_gguf.py"), run_name="__main__")
    return output


def _with_subclasses(kind):
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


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
