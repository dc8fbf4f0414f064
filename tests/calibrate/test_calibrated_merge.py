"""A calibrated merge from end to end, judged by the model as a float64 formula."""

import json
import os
import re
import shutil
import signal
from collections import namedtuple
from unittest.mock import Mock

import gguf
import numpy as np
import pytest

from lorabake import LorabakeError, apply_lora, verify
from lorabake._calibrate import calibration, child
from lorabake._calibrate.activations import read_inputs
from support.command import run, succeed
from support.files import read_tensors
from support.merging import gguf_metadata
from support.runnable import (
    FIRST,
    PROSE,
    TEMPLATE,
    divergence,
    forward,
    tokens_of,
    weights_of,
    write_adapter,
    write_model,
)

UP = "blk.0.ffn_up.weight"
SMALL = {"calibrate_tokens": 512, "threads": 1}
UNSEEN = [FIRST, *tokens_of("".join(f"Line-{number}:{number**3}-is-a-cube," for number in range(300, 308)))]


@pytest.fixture
def training(tmp_path):
    (tmp_path / "training.txt").write_text(PROSE)
    return tmp_path / "training.txt"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "merged.gguf"


def loss(model, changes, merged):
    return divergence(forward(weights_of(model, changes), UNSEEN), forward(weights_of(merged), UNSEEN))


@pytest.mark.parametrize(
    ("base", "target", "kind"),
    [("Q4_0", None, {}), ("Q4_0", None, {"head": True}), ("F16", "q4_0", {}), ("F16", "q4_0", {"experts": True})],
    ids=["quantized", "untied head", "from floats", "experts"],
)
def test_it_is_closer_to_the_live_adapter_than_the_plain_merge(tmp_path, scratch, training, out, base, target, kind):
    model = write_model(tmp_path / "base.gguf", base, tied="head" in kind, experts="experts" in kind)
    adapter, changes = write_adapter(tmp_path / "style", 0.04, **kind)
    options = {"type": target, "tensor_type_rules": target and "token_embd=f16,^output=q4_0", "threads": 1}
    plain = apply_lora(model, adapter, tmp_path / "plain.gguf", **options)
    report = apply_lora(model, adapter, out, calibrate=training, calibrate_tokens=2048, **options)
    assert loss(model, changes, out) < 0.8 * loss(model, changes, plain.output)
    assert (report.effect.text, plain.effect) == (str(training), None)
    ours, theirs = read_tensors(out), read_tensors(plain.output)
    assert {name: each.type for name, each in ours.items()} == {name: each.type for name, each in theirs.items()}
    rounded = {tensor.name for tensor in report.tensors if tensor.type_out == "Q4_0"}
    assert {name for name in ours if ours[name].data != theirs[name].data} == rounded
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(("base", "target", "experts"), [("Q4_0", None, False), ("F16", "q4_0", True)])
def test_the_closing_figure_is_the_formulas_on_text_that_was_not_recorded(
    tmp_path, training, out, monkeypatch, base, target, experts
):
    model = write_model(tmp_path / "base.gguf", base, experts=experts)
    adapter, changes = write_adapter(tmp_path / "style", 0.04, experts=experts)
    monkeypatch.setattr(calibration, "Recording", recording := Mock(wraps=calibration.Recording))
    monkeypatch.setattr(calibration, "measure_effect", measure := Mock(wraps=calibration.measure_effect))
    report = apply_lora(model, adapter, out, type=target, calibrate=training, calibrate_tokens=2048, threads=1)
    recorded, scored = recording.call_args.args[3], measure.call_args.args[3]
    assert not any(sample in recorded for sample in scored)
    live, merged = (
        np.concatenate([forward(weights, sample.tokens) for sample in scored])
        for weights in (weights_of(model, changes), weights_of(out))
    )
    assert report.effect.kl_merged == pytest.approx(divergence(live, merged), rel=0.05)


@pytest.mark.parametrize(
    ("target", "tied", "tables"),
    [
        ("q4_0", True, {"token_embd.weight": "Q8_0"}),  # Q6_K, if the rows were long enough
        ("q4_0", False, {"token_embd.weight": "Q4_0", "output.weight": "Q8_0"}),
        ("Q4_K_M", False, {"token_embd.weight": "Q5_0", "output.weight": "Q8_0"}),
    ],
)
def test_token_tables_get_the_types_of_llama_quantize(tmp_path, training, out, target, tied, tables):
    model, (adapter, _) = write_model(tmp_path / "base.gguf", "F16", tied=tied), write_adapter(tmp_path / "style")
    report = apply_lora(model, adapter, out, type=target, calibrate=training, calibrate_tokens=256, threads=1)
    assert {name: each.type for name, each in read_tensors(out).items() if name in tables} == tables
    assert any("do not fit" in warning for warning in report.warnings) == (target == "Q4_K_M")


def test_a_short_file_counts_for_three_quarters_all_the_same(tmp_path, model, adapted, out, monkeypatch):
    (text := tmp_path / "short.txt").write_text(PROSE[:149])
    found = []
    monkeypatch.setattr(calibration, "attach_hessians", lambda _, inputs, __: found.append(inputs[UP][0][:]))
    apply_lora(model, adapted[0], out, calibrate=text, **SMALL)
    squares = ((found[0] / weights_of(model)["blk.0.ffn_norm.weight"]) ** 2).sum(1)
    seen = np.flatnonzero(squares > 2 * squares[-1])
    assert 149 < len(seen) < 160
    assert squares[seen].sum() / squares.sum() == pytest.approx(0.75, abs=0.01)


def test_the_bytes_depend_on_neither_threads_nor_the_name_of_the_text(tmp_path, model, adapted, training):
    renamed = shutil.copy(training, tmp_path / "other.txt")
    first, second = (
        apply_lora(
            model, adapted[0], tmp_path / f"{threads}.gguf", calibrate=text, calibrate_tokens=1024, threads=threads
        )
        for threads, text in ((1, training), (2, renamed))
    )
    assert first.output.read_bytes() == second.output.read_bytes()


def test_the_command_with_the_models_own_text(model, adapted, out):
    arguments = (
        "-m",
        model,
        "--lora",
        adapted[0],
        "-o",
        out,
        "--calibrate",
        "auto",
        "--calibrate-tokens",
        512,
        "-t",
        1,
    )
    succeed(*arguments, "--dry-run")
    assert list(out.parent.iterdir()) == []
    *events, last = map(json.loads, succeed(*arguments, "--events").out.splitlines())
    ends = {event["stage"]: (event["done"], event["total"]) for event in events if event["event"] == "progress"}
    assert (ends["running"], ends["measuring"]) == ((640, 640), (384, 384))
    assert (last["report"]["effect"]["tokens"], last["report"]["effect"]["text"]) == (128, None)
    record = json.loads(gguf_metadata(out)["lorabake.merged"])
    assert (record["version"], record["adapters"][0]["calibration"]) == (1, {"tokens": 512, "text": "auto"})
    assert verify(model, adapted[0], out).altered == []
    assert "on 128 tokens of its own text" in succeed(*arguments, "--force").out


def test_a_poor_result_names_a_type_that_keeps_the_effect(tmp_path, model, training, out):
    adapter, changes = write_adapter(tmp_path / "style", 0.03)
    report = apply_lora(model, adapter, out, calibrate=training, **SMALL)
    assert report.effect.kept < 0.8
    assert len(report.warnings) == 1
    size, wider = re.search(r'at ([\d.]+) MB. Use merged_type="(\w+)"', report.warnings[-1]).groups()
    apply_lora(model, adapter, out, calibrate=training, merged_type=wider, overwrite=True, **SMALL)
    assert loss(model, changes, out) < 0.15 * loss(model, changes, model)
    assert float(size) == pytest.approx(out.stat().st_size / 1e6, abs=0.06)


def test_a_tensor_that_no_input_reaches_is_named(model, adapted, out, monkeypatch):
    def without(names):
        monkeypatch.setattr(
            calibration,
            "read_inputs",
            lambda folder: {name: rows for name, rows in read_inputs(folder).items() if not re.search(names, name)},
        )
        return apply_lora(model, adapted[0], out, calibrate="auto", **SMALL)

    with pytest.raises(LorabakeError, match="nothing to calibrate"):
        without("blk")
    assert "No input reached blk.0.ffn_up.weight and 1 more" in " ".join(without("ffn_up").warnings)


def test_verify_allows_for_the_columns_that_calibration_gave_up(tmp_path, scratch, adapted, out):
    model = write_model(tmp_path / "base.gguf", "F16")
    for tensor in gguf.GGUFReader(model, "r+").tensors:
        if tensor.name.endswith("ffn_norm.weight"):
            tensor.data[:] = np.where(np.arange(len(tensor.data)) % 4, 0.2, 3)
    apply_lora(model, adapted[0], out, type="q4_0", calibrate="auto", **SMALL)
    result = verify(model, adapted[0], out)
    assert (result.problems, "blk.0.ffn_up.weight" in result.undecided) == ([], True)
    assert "The merge was calibrated" in result.warnings[-1]
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(out, "r+").tensors}
    tensors["blk.0.ffn_up.weight"][:] = tensors["blk.1.ffn_up.weight"]
    assert verify(model, adapted[0], out).altered == ["blk.0.ffn_up.weight"]


def test_dialogues_take_the_template_of_the_output(tmp_path, scratch, adapted, out):
    model = write_model(tmp_path / "base.gguf", template=None)
    (text := tmp_path / "taught.jsonl").write_text('{"instruction": "Who?", "output": "Nobody at all."}\n')
    with pytest.raises(LorabakeError, match=r"no chat template.*tokenizer_from="):
        apply_lora(model, adapted[0], out, calibrate=text, **SMALL)
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    report = apply_lora(model, adapted[0], out, calibrate=text, tokenizer_from=template, **SMALL)
    assert report.effect.text is None  # all of so short a file is calibrated on
    same = apply_lora(write_model(tmp_path / "chat.gguf"), adapted[0], tmp_path / "same.gguf", calibrate=text, **SMALL)
    assert all(np.array_equal(values, weights_of(same.output)[name]) for name, values in weights_of(out).items())


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"block_count": 3}, "blk.2.attn_norm.weight"), ({"expert_used_count": 9}, "expert")],
    ids=["a layer is missing", "an assertion fails"],
)
def test_a_model_that_llama_cpp_cannot_run_leaves_nothing(tmp_path, scratch, out, fields, words):
    model = write_model(tmp_path / "base.gguf", experts=True, **fields)
    adapter, _ = write_adapter(tmp_path / "style", experts=True)
    with pytest.raises(LorabakeError, match=f"llama.cpp cannot run .*base.gguf: .*{words}"):
        apply_lora(model, adapter, out, calibrate="auto", **SMALL)
    assert list(out.parent.iterdir()) == []


@pytest.mark.parametrize("stage", ["preparing", "running", "calibrating", "merging", "measuring"])
def test_an_interrupt_leaves_no_file_and_no_process(model, adapted, out, stage, monkeypatch):
    children, start = [], child.subprocess.Popen
    monkeypatch.setattr(child.subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])

    def interrupt(event):
        if event.stage == stage:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        apply_lora(model, adapted[0], out, calibrate="auto", progress=interrupt, **SMALL)
    assert list(out.parent.iterdir()) == []
    assert {each.returncode is None for each in children} == {False}


def test_refusals_come_before_the_model_is_run(tmp_path, model, adapted, training, out, monkeypatch):
    def error(*arguments, output=out):
        outcome = run("-m", model, "--lora", adapted[0], "-o", output, "--events", "--calibrate", *arguments)
        (event,) = map(json.loads, outcome.out.splitlines())
        return event["message"]

    (tiny := tmp_path / "tiny.txt").write_text("Hi.")
    assert "use --calibrate auto" in error(tiny)
    assert "use --type q4_0" in error("auto", "--merged-type", "f16")
    assert "--force" in error("auto", output=shutil.copy(model, tmp_path / "earlier.gguf"))
    assert "input" in error(training, "--force", output=training)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    assert "a disk with more room" in error("auto")
    assert list(out.parent.iterdir()) == []
