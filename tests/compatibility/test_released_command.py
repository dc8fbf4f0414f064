"""The command of 0.1.0: flags, exit statuses, error codes and JSON. A later version may add to them, and no more."""

import contextlib
import io
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import lorabake
from lorabake.cli import main
from support.command import SAMPLE, SAMPLE_ADAPTER, SAMPLE_MODEL, run, succeed
from support.files import lora_pair, normal, write_peft, write_safetensors
from support.merging import llama_gguf, up_adapter

# Each entry is a flag's spellings, and the arguments that it is tried with.
MODELS = {
    "-m --model": ["./absent.gguf"],
    "--diffusion-model": ["./absent.gguf"],
    "--high-noise-diffusion-model": ["./absent.gguf"],
    "--clip_l --clip-l": ["./absent.gguf"],
    "--clip_g --clip-g": ["./absent.gguf"],
    "--t5xxl": ["./absent.gguf"],
    "--mmproj": ["./absent.gguf"],
    "--name-map": ["map.json"],
}
ADAPTERS = {
    "--lora": ["./a", "./a,./b"],
    "--lora-scaled": ["./a:0.5", "./a:0.5,./b:-1", "./a 0.5"],
    "-p --prompt": ["<lora:a:0.5>", "<lora:a>"],
    "--lora-model-dir": [". -p <lora:a>"],
    "--strength": ["0.5"],
    "--rules": ["attn=0.5,ffn=0"],
    "--role": ["model"],
    "--skip-unmatched": [""],
}
OUTPUT = {"-o --output": ["out.gguf"], "--force": [""]}
THREADS = {"-t --threads": ["2", "0", "-1"]}
MESSAGES = {"--json": [""], "--events": [""], "-q --quiet": [""], "-v --verbose": [""]}
MERGING = {
    "--dry-run": [""],
    "--type": ["q4_K", "BF16"],
    "--merged-type": ["f16"],
    "--tensor-type-rules": ["attn=q8_0,ffn=q4_0"],
    "--imatrix --imat-in": ["imatrix.gguf"],
    "--rounding": ["auto", "nearest", "stochastic"],
    "--tokenizer-from": ["folder"],
    "--backend": ["auto", "cpu"],
}
FLAGS = {
    "": MODELS | ADAPTERS | OUTPUT | MERGING | THREADS | MESSAGES,
    "merge": MODELS | ADAPTERS | OUTPUT | MERGING | THREADS | MESSAGES,
    "verify": MODELS | ADAPTERS | {"-o --merged": ["out.gguf"]} | THREADS | MESSAGES,
    "inspect": MODELS | {"--plot": ["chart.png"], "--force": [""]} | MESSAGES,
    "convert": MODELS | ADAPTERS | OUTPUT | {"--type": ["f32", "f16", "bf16", "F32", "F16", "BF16"]} | MESSAGES,
    "layout": MODELS | OUTPUT | MESSAGES,
}

# The fields of each JSON document, with their types. A list holds what each of its items has.
NUMBER, NONE = (int, float), type(None)
UNMATCHED = [{"adapter": str, "key": str, "reason": str}]
MEASURES = {
    "adapters": [
        {"name": str, "path": str, "strength": NUMBER, "scale_source": str, "algorithms": [str]}
        | {"declared_base": str, "tensors": int, "kept": NUMBER, "verdict": str}
    ],
    "tensors": [{"file": str, "name": str, "type_in": str, "type_out": str, "kept": NUMBER, "noise": NUMBER}],
    "unmatched": UNMATCHED,
    "warnings": [str],
    "seconds": NUMBER,
}
REPORT = MEASURES | {"output": str, "model_name": str, "family": str, "rounding": str, "backend": str}
REPORT |= {"dry_run": bool, "bytes_in": int, "bytes_out": int}
VERIFICATION = MEASURES | {"ok": bool, "problems": list, "intact": int, "converted": list, "altered": list}
VERIFICATION |= {"missing": list}
BLOCKS = [{"stack": str, "index": int, "change": NUMBER}]
CONTENTS = {"kind": str, "name": str, "path": str, "format": str, "bytes": int, "family": str, "warnings": list}
CONTENTS |= {"types": [{"type": str, "tensors": int, "weights": int, "bytes": int}]}
ADAPTER = CONTENTS | {
    "declared_base": str,
    "algorithms": dict,
    "scale_sources": [str],
    "trigger_words": list,
    "frequent_tags": list,
    "training": dict,
    "modules": [{"name": str, "algorithm": str, "rank": int, "scale": NUMBER, "change": NUMBER}],
    "blocks": BLOCKS,
    "fit": NONE,
}
FIT = {"model_name": str, "family": str, "fits": bool, "problem": str, "blocks": BLOCKS, "unmatched": UNMATCHED}
FIT |= {"tensors": [{"role": str, "name": str, "type": str, "change": NUMBER}]}
MODEL = CONTENTS | {
    "files": int,
    "components": [str],
    "tensors": [{"name": str, "type": str, "shape": [int]}],
    "merged": [
        {"name": str, "sha256": str, "config_sha256": str, "strength": NUMBER, "rounding": str, "lorabake": str}
    ],
}
CONVERSION = {"output": str, "format": str, "tensors": int, "bytes_out": int, "adapters": [str]}
CONVERSION |= {"unmatched": UNMATCHED, "warnings": [str]}
LAYOUT = {"output": str, "bytes_out": int, "model_name": str, "family": str, "warnings": list, "parameters": int}
ERROR = {"code": str, "message": str}
EVENTS = {
    "progress": {"stage": str, "tensor": str, "done": int, "total": int},
    "warning": {"message": str},
    "report": {"report": REPORT},
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def partly_fitting(tmp_path):
    """An adapter for the sample with one module that lands nowhere, so that no list of a report is empty."""
    folder = shutil.copytree(SAMPLE_ADAPTER, tmp_path / "partly")
    stray, _ = lora_pair("base_model.model.model.layers.7.self_attn.q_proj", 48, 64, rank=8)
    write_safetensors(folder / "adapter_model.safetensors", load_file(folder / "adapter_model.safetensors") | stray)
    return ("-m", SAMPLE_MODEL, "--lora", folder, "--skip-unmatched")


def assert_has(value, released, where="the document"):
    if isinstance(released, dict):
        assert released.keys() <= value.keys(), where
        for name in released:
            assert_has(value[name], released[name], name)
    elif isinstance(released, list):
        assert isinstance(value, list), where
        assert value, where
        for item in value:
            assert_has(item, released[0], where)
    else:
        assert isinstance(value, released), where


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("command", FLAGS)
def test_the_help_names_every_flag(command):
    flags = {"-h", "--help", "--version", *" ".join(FLAGS[command]).split()}
    for spelling in ("-h", "--help"):
        assert flags <= set(re.findall(r"(?<![\w-])--?[\w-]+", succeed(*command.split(), spelling).out))
    assert succeed(*command.split(), "--version").out == f"lorabake {lorabake.__version__}\n"


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_takes_its_arguments(command):
    """No input exists, so a sound command line ends with status 1. One that is not understood ends with 2."""
    required = {"-m --model": "./absent.gguf", "--lora": "./a", "-o --merged": "out.gguf"}
    start = [command, "./absent"] if command == "inspect" else command.split()
    assert run(*start, "--no-such-flag").status == 2
    for spellings, cases in FLAGS[command].items():
        others = [
            (flags.split()[0], required[flags]) for flags in required if flags in FLAGS[command].keys() - {spellings}
        ]
        for flag in spellings.split():
            for case in cases:
                outcome = run(*start, *(word for pair in others for word in pair), flag, *case.split())
                assert outcome.status == 1, (flag, case, outcome.err)


def test_the_backends_are_listed():
    assert "--list-backends" in succeed("--help").out
    assert succeed("--list-backends").out.startswith("cpu")


def test_the_package_runs_as_a_module():
    done = subprocess.run([sys.executable, "-m", "lorabake", "--no-such-flag"], capture_output=True, check=False)
    assert done.returncode == 2


def test_the_json_of_merge_verify_and_a_model(partly_fitting):
    assert_has(succeed(*partly_fitting, "-o", "out.gguf", "--json").json, REPORT)
    assert_has(succeed("verify", *partly_fitting, "--merged", "out.gguf", "--json").json, VERIFICATION)
    model = succeed("inspect", "out.gguf", "--json").json
    assert_has(model, MODEL)
    assert model["kind"] == "model"


def test_the_json_of_an_adapter_and_its_fit(partly_fitting):
    adapter = succeed("inspect", SAMPLE_ADAPTER, "--json").json
    assert_has(adapter, ADAPTER)
    assert adapter["kind"] == "adapter"
    misfit = run("inspect", partly_fitting[3], "-m", SAMPLE_MODEL, "--json")
    assert_has(misfit.json, {"fit": FIT})
    assert misfit.status == 1


def test_the_json_of_convert_and_layout(partly_fitting):
    assert_has(succeed("convert", *partly_fitting, "-o", "out.gguf", "--json").json, CONVERSION)
    assert_has(succeed("layout", "-m", SAMPLE_MODEL, "--json").json, LAYOUT)


def test_the_events(partly_fitting):
    events = lines_of(succeed(*partly_fitting, "-o", "out.gguf", "--events").out)
    for name, fields in EVENTS.items():
        assert_has([event for event in events if event["event"] == name], [fields], name)
    assert events[-1]["event"] == "report"
    last = lines_of(run(*partly_fitting, "-o", "out.gguf", "--events").out)[-1]
    assert_has(last, ERROR)
    assert last["event"] == "error"


def test_a_problem_that_verify_finds_is_status_1():
    outcome = run("verify", *SAMPLE, "--merged", SAMPLE_MODEL, "--json")
    assert (outcome.status, outcome.json["ok"]) == (1, False)


def merge_of(tensors, *flags):
    """Arguments that merge these tensors into a model with one F16 weight."""
    weights = {"layer.weight": normal(0, 48, 64).astype(np.float16)}
    model, adapter = write_safetensors("model.safetensors", weights), write_safetensors("a.safetensors", tensors)
    return ("-m", model, "--lora", adapter, *flags)


def written(name, content):
    Path(name).write_bytes(content)
    return name


def broken_config():
    folder = write_peft(Path("broken"), PAIR)
    written(folder / "adapter_config.json", b"{")
    return folder


def ternary_model():
    return llama_gguf(Path("ternary.gguf"), up="TQ2_0")


PAIR, _ = lora_pair("layer", 48, 64)
FLUX_PAIR, _ = lora_pair("transformer.single_transformer_blocks.0.attn.to_q", 3072, 3072)
REFUSALS = {
    "invalid_argument": lambda: (*SAMPLE, "--type", "q9_9"),
    "not_found": lambda: ("-m", "./absent.gguf", "--lora", SAMPLE_ADAPTER),
    # A name that the system forbids. Windows reports one that is too long as not found.
    "io_error": lambda: (*SAMPLE, "-o", "x?.gguf" if sys.platform == "win32" else "x" * 300 + ".gguf"),
    "invalid_file": lambda: ("-m", written("text.gguf", b"This is no model. " * 9), "--lora", SAMPLE_ADAPTER),
    "truncated": lambda: ("-m", written("cut.gguf", SAMPLE_MODEL.read_bytes()[:-999]), "--lora", SAMPLE_ADAPTER),
    "invalid_config": lambda: ("-m", SAMPLE_MODEL, "--lora", broken_config()),
    "unsupported": lambda: ("-m", SAMPLE_MODEL, "--lora", write_peft(Path("prompt"), PAIR, peft_type="PROMPT_TUNING")),
    "wrong_model": lambda: ("-m", SAMPLE_MODEL, "--lora", write_safetensors("flux.safetensors", FLUX_PAIR)),
    "unmatched_keys": lambda: merge_of(PAIR | lora_pair("elsewhere", 48, 64)[0]),
    "shape_mismatch": lambda: merge_of(lora_pair("layer", 40, 64)[0]),
    "incomplete_adapter": lambda: merge_of({"layer.lora_A.weight": PAIR["layer.lora_A.weight"]}),
    "not_finite": lambda: merge_of({key: factor * np.nan for key, factor in PAIR.items()}),
    "overflow": lambda: merge_of(PAIR, "--strength", "1e10"),
    "adapter_lost": lambda: ("-m", ternary_model(), "--lora", up_adapter(Path("light"))[0]),
    "output_exists": lambda: (*SAMPLE, "-o", written("taken.gguf", b"")),
}


@pytest.mark.parametrize("code", REFUSALS)
def test_an_error_keeps_its_code_and_status(code):
    outcome = run(*REFUSALS[code](), "--json")
    assert_has(outcome.json, {"error": ERROR})
    assert (outcome.json["error"]["code"], outcome.status) == (code, 2 if code == "invalid_argument" else 1)


def merge_disturbed_by(disturb):
    """Merges the sample, calling `disturb` when the first event is printed. Returns the status and the error code."""

    class Stream(io.StringIO):
        def write(self, text):
            is_first = not self.tell()
            super().write("\n" if is_first else text)
            if is_first:
                disturb()

    with contextlib.redirect_stdout(Stream()) as stream:
        status = main([*map(str, SAMPLE), "-o", "out.gguf", "--events"])
    return status, json.loads(stream.getvalue().splitlines()[-1])["code"]


SIGNALS = {"SIGHUP": 129, "SIGINT": 130, "SIGTERM": 143}


@pytest.mark.parametrize("name", [name for name in SIGNALS if hasattr(signal, name)])
def test_a_signal_keeps_its_code_and_status(name):
    number = getattr(signal, name)
    previous = signal.signal(number, signal.default_int_handler)  # the command leaves an ignored signal ignored
    try:
        assert merge_disturbed_by(lambda: signal.raise_signal(number)) == (SIGNALS[name], "cancelled")
    finally:
        signal.signal(number, previous)


def test_a_failed_allocation_keeps_its_code_and_status():
    assert merge_disturbed_by(lambda: bytearray(sys.maxsize)) == (1, "out_of_memory")
