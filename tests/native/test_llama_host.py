"""The example app on llama.cpp, linked with the llama.cpp that llama-cpp-python installs."""

import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import command
from support.native import ROOT, run
from support.runnable import FIRST, FIRST_BYTE, forward, tokens_of, weights_of, write_adapter, write_model

PROMPT, TOKENS = "Line-1:", 12


@pytest.fixture(scope="module")
def host(build, prefix, tmp_path_factory):
    """Gives the text for each choice, and llama.cpp's log."""
    folder, packages = tmp_path_factory.mktemp("llama_host"), Path(find_spec("llama_cpp").origin).parents[1]
    options = [f"-DCMAKE_PREFIX_PATH={packages};{prefix}", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"]
    run("cmake", "-S", ROOT / "examples" / "llama_host", "-B", folder, *options)
    run("cmake", "--build", folder)

    def generate(model, *choices):
        arguments = [folder / "llama_host", model, PROMPT, str(TOKENS), *choices]
        done = subprocess.run(arguments, env=os.environ | build.preloading, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr
        return [text[:-1] for text in re.split(rb"== .* tokens/s\n", done.stdout)[1:]], done.stderr

    return generate


def converted(adapter, model):
    command.succeed("convert", "-m", model, "--lora", adapter, "-o", adapter.with_suffix(".gguf"))
    return adapter.with_suffix(".gguf")


def likeliest_text(weights):
    tokens = [FIRST, *tokens_of(PROMPT)]
    for _ in range(TOKENS):
        tokens.append(forward(weights, tokens)[-1].argmax())
    return bytes(token - FIRST_BYTE for token in tokens[-TOKENS:] if token >= FIRST_BYTE)


def test_baked_and_live_adapters_give_the_formulas_text(host, tmp_path):
    model = write_model(tmp_path / "base.gguf", "F32")
    adapter, changes = write_adapter(tmp_path / "style", 0.1)
    baked, live = adapter, converted(adapter, model)
    base, tuned = likeliest_text(weights_of(model)), likeliest_text(weights_of(model, changes))
    assert base != tuned
    texts, _ = host(model, "none", baked, f"live={live}", baked, "none")
    assert texts == [base, tuned, tuned, tuned, base]


def test_quantized_weights_switch_to_the_merged_files_text_and_back(host, library, tmp_path):
    model = write_model(tmp_path / "base.gguf", "Q4_0")
    adapter = write_adapter(tmp_path / "style", 0.1)[0]
    (merged,), _ = host(library.apply_lora(model, [(adapter, 0.8)], tmp_path / "merged.gguf"), "none")
    (first, switched, last), log = host(model, "none", f"{adapter}:0.8", "none")
    assert first == last != switched == merged
    if "avx2" in Path("/proc/cpuinfo").read_text():
        assert b"CPU_REPACK model buffer" in log
