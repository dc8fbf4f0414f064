"""A pytest plugin: each merge of files that a test asks of Python is repeated by the native command, which must agree.

$PARITY_COMMAND is that command. How each merge went is added to the file $PARITY_LOG, one line of JSON for each.
"""

import importlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import pytest

from lorabake import LorabakeError
from lorabake._models.files import open_model

_OF_PYTHON = (
    "type",
    "merged_type",
    "tensor_type_rules",
    "calibrate",
    "name_map",
    "tokenizer_from",
    "dry_run",
    "progress",
)
# As docs/embedding.md lists them.
_NEEDS_PYTHON = re.compile(
    "(is a PyTorch pickle|in PyTorch's format, and|is a pipeline of|head by head|cannot be untied|is a stored copy of"
    "|adapter enlarges|a module that the model lacks|resized the vocabulary).*lorabake (command|convert)"
)
_ONLY_PYTHON_REFUSES = re.compile("added tokens of their own|holds weights quantized with")
# The native command is given an output in the model's own format.
_OF_THE_OUTPUT = re.compile("Give the output the suffix|convert_hf_to_gguf.py")
_ABOUT_SIDE_FILES = ("Left out of the output", "The output", "tokenizer", "template")


def arguments_for(model, adapters, options):
    """None if the native command has no flags for this."""
    models = model if isinstance(model, Mapping) else {"model": model}
    sources = [*models.values(), *(adapter.source for adapter in adapters)]
    if any(getattr(options, name) for name in _OF_PYTHON) or any(adapter.rules for adapter in adapters):
        return None
    if not adapters or not all(isinstance(source, str | Path) and Path(source).exists() for source in sources):
        return None
    arguments = ["--json", "--rounding", options.rounding, *["--skip-unmatched"] * options.skip_unmatched]
    for role, path in models.items():
        arguments += [f"--{role if role.startswith('clip') else role.replace('_', '-')}", path]
    for adapter in adapters:
        arguments += [
            "--lora-scaled",
            adapter.source,
            str(adapter.strength),
            *(["--role", adapter.role] if adapter.role else []),
        ]
    return arguments + (["--imatrix", options.imatrix] if options.imatrix else [])


def run_native(arguments, folder):
    """The report or the error, for whichever kind of output the models have."""
    for name in ("out.safetensors", "out.gguf", "out"):
        command = [os.environ["PARITY_COMMAND"], *arguments, "-o", folder / name]
        done = subprocess.run(command, capture_output=True, check=False, timeout=120)
        assert done.stdout, done.stderr.decode(errors="replace")
        result = json.loads(done.stdout)
        if "output must be" not in result.get("error", {}).get("message", ""):
            break
    return result


def tensors_below(path):
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.suffix in (".gguf", ".safetensors")]
    return {(one.name, one.type, one.read()) for file in files for one in open_model(file).view.tensors.values()}


def compare(native, report):
    """Of two merges that succeeded."""
    assert tensors_below(Path(native["output"])) == tensors_below(report.output)
    ours = report.to_dict()
    assert native.keys() == ours.keys()
    assert (native["family"], native["unmatched"] == []) == (ours["family"], ours["unmatched"] == [])
    for theirs, own in zip(native["adapters"], ours["adapters"], strict=True):
        assert theirs == own | {key: pytest.approx(own[key], abs=1e-6) for key in ("kept", "strength")}
    assert {one["name"]: one["noise"] for one in native["tensors"]} == pytest.approx(
        {one.name: one.noise for one in report.tensors}
    )

    def problems(warnings):
        return {
            text.split(". ")[0].rstrip(".") for text in warnings if not any(word in text for word in _ABOUT_SIDE_FILES)
        }

    assert problems(native["warnings"]) == problems(report.warnings)


def note(outcome, **more):
    with Path(os.environ["PARITY_LOG"]).open("a") as log:
        print(json.dumps({"outcome": outcome, "test": os.environ["PYTEST_CURRENT_TEST"], **more}), file=log)


def compare_refusals(error, refusal):
    is_of_output = refusal.code == "output_exists" or _OF_THE_OUTPUT.search(refusal.message)
    is_listed = _NEEDS_PYTHON.search(error["message"]) or _ONLY_PYTHON_REFUSES.search(refusal.message)
    is_same = refusal.code == error["code"]
    assert is_same or is_listed or is_of_output, (refusal.code, refusal.message, error)
    note("refused" if is_same else "other", message=error["message"])


@pytest.fixture(autouse=True)
def repeated_natively(monkeypatch):
    api = importlib.import_module("lorabake._api.apply_lora")
    merge_files = api.merge_files

    def both(model, adapters, output, options):
        if (arguments := arguments_for(model, adapters, options)) is None:
            return merge_files(model, adapters, output, options)
        with tempfile.TemporaryDirectory() as folder:
            native = run_native(arguments, Path(folder))
            error = native.get("error", {"code": None, "message": ""})
            needs_python = bool(_NEEDS_PYTHON.search(error["message"]))
            try:
                report = merge_files(model, adapters, output, options)
            except LorabakeError as refusal:
                compare_refusals(error, refusal)
                raise
            if needs_python:
                note("needs Python", message=error["message"])
            elif report.output.suffix == Path(native.get("output", report.output)).suffix or report.output.is_dir():
                assert not error["code"], error["message"]
                compare(native, report)
                note("same", family=report.family, trainers=[adapter.trainer for adapter in report.adapters])
        return report

    monkeypatch.setattr(api, "merge_files", both)
