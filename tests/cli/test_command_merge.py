"""The default command, on the sample."""

import json
import runpy
import signal
import subprocess
import sys

import numpy as np
import pytest

from lorabake._base.terminal import duration, size
from lorabake._cli.console import Console
from lorabake.cli import main
from support.command import EXAMPLES, SAMPLE, SAMPLE_ADAPTER, SAMPLE_MODEL, run, succeed
from support.files import kept, lora_pair, normal, read_tensors, write_gguf, write_peft, write_safetensors

QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def _work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)


def kept_of_sample(path):
    factors = read_tensors(SAMPLE_ADAPTER / "adapter_model.safetensors")
    up, down = (factors[f"base_model.model.model.layers.1.mlp.up_proj.lora_{half}.weight"].values for half in "BA")
    base, merged = (read_tensors(file)["blk.1.ffn_up.weight"].values for file in (SAMPLE_MODEL, path))
    return kept(base, merged, 16 / 8 * up @ down)


def test_the_sample_is_what_its_script_makes(tmp_path):
    runpy.run_path(str(EXAMPLES / "make_sample.py"))["make_sample"](tmp_path)
    made = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(made) == 3
    assert sum(path.stat().st_size for path in made) < 2_000_000
    for path in made:
        assert path.read_bytes() == (EXAMPLES / "sample" / path.relative_to(tmp_path)).read_bytes()


def test_the_sample_merges_in_a_process_that_loads_no_heavy_library(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "lorabake", *SAMPLE]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert not imported & {"numpy", "gguf", "matplotlib", "huggingface_hub", "torch"}
    (output,) = tmp_path.iterdir()
    assert kept_of_sample(output) == pytest.approx(1, abs=0.1)
    for words in [output.name, "lorabake-sample", "14 tensors (Q4_0)", "kept"]:
        assert words in process.stdout


def test_nearest_rounding_loses_the_sample_and_a_warning_says_so(tmp_path):
    outcome = succeed(*SAMPLE, "-o", "out.gguf", "--rounding", "nearest", "-q")
    assert kept_of_sample(tmp_path / "out.gguf") < 0.2
    assert outcome.out == ""
    assert outcome.err.startswith("warning: ")


def test_json_is_one_document():
    outcome = succeed(*SAMPLE, "-o", "out.gguf", "--json", "-t", "-1")
    assert {"output", "adapters", "tensors", "unmatched", "warnings", "seconds"} <= set(outcome.json)
    assert len(outcome.json["tensors"]) == 14
    assert outcome.err == ""


def test_events_are_json_lines_that_end_with_the_report_or_the_error():
    arguments = [*SAMPLE, "-o", "out.gguf", "--rounding", "nearest", "--events"]
    *progress, warning, report = map(json.loads, succeed(*arguments).out.splitlines())
    assert {event["event"] for event in progress} == {"progress"}
    assert progress[-1]["done"] == progress[-1]["total"] > 0
    assert (warning["event"], report["event"]) == ("warning", "report")
    assert report["report"]["warnings"] == [warning["message"]]
    again = run(*arguments)
    assert (again.status, again.json["event"], again.json["code"]) == (1, "error", "output_exists")


def test_a_dry_run_lists_the_tensors_and_writes_nothing(tmp_path):
    text = succeed(*SAMPLE, "--dry-run", "-v", "--merged-type", "q8_0").out
    assert "Dry run" in text
    assert text.count("Q4_0 to Q8_0") == 14 + 1
    assert not list(tmp_path.iterdir())


def test_the_bar_and_colour_appear_only_on_a_terminal(monkeypatch):
    piped = succeed(*SAMPLE, "--force")
    assert (piped.err, "\x1b" in piped.out) == ("", False)
    seen = succeed(*SAMPLE, "--force", terminal=True)
    assert "100%" in seen.err
    assert "\x1b[" in seen.out
    assert not seen.err.split("\r")[-2].strip()  # the bar is wiped
    monkeypatch.setenv("NO_COLOR", "1")
    plain = succeed(*SAMPLE, "--force", terminal=True, encoding="ascii")
    assert "###" in plain.err
    assert "\x1b" not in plain.out + plain.err


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_in_mid_merge_leaves_nothing_behind(number, status, tmp_path, monkeypatch):
    def interrupt(_console, event):
        if event.stage == "merging":
            assert list(tmp_path.iterdir())
            signal.raise_signal(number)

    monkeypatch.setattr(Console, "progress", interrupt)
    previous = signal.signal(number, signal.default_int_handler)  # a shell's background jobs start with SIGINT ignored
    try:
        outcome = run(*SAMPLE, "--json")
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous)
    assert (outcome.status, outcome.json["error"]["code"]) == (status, "cancelled")
    assert not list(tmp_path.iterdir())


def test_a_failure_is_one_message_and_no_output(tmp_path):
    tensors, _ = lora_pair(QUERY, 256, 256)
    tensors[f"{QUERY}.lora_A.weight"][0, 0] = np.nan
    outcome = run("-m", SAMPLE_MODEL, "--lora", write_peft(tmp_path / "broken", tensors, r=4, lora_alpha=8))
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith("error: ")
    assert [path.name for path in tmp_path.iterdir()] == ["broken"]


@pytest.mark.parametrize("command", [[], ["--skip-unmatched", "-v"], ["--skip-unmatched", "--json"], ["inspect"]])
def test_text_from_a_file_cannot_steer_the_terminal(command, tmp_path):
    hostile = "x\x1b]0;title\x07\x9b2J\r\u202e\nWrote"
    tensors = lora_pair(QUERY, 256, 256)[0] | lora_pair(hostile, 8, 8)[0]
    adapter = write_peft(tmp_path / "adapter", tensors, r=4, lora_alpha=8, base_model_name_or_path=hostile)
    outcome = run(*command, *([] if "inspect" in command else ["--lora"]), adapter, "-m", SAMPLE_MODEL)
    text = outcome.out + outcome.err
    assert "0;title" in text
    assert text.replace("\n", "").isprintable()
    assert "\nWrote." not in text


@pytest.mark.parametrize(
    ("merge", "status", "verdict"),
    [([], 0, "present"), (["--rounding", "nearest"], 1, "lost"), (["--strength", "2"], 1, "doubled")],
)
def test_verify(merge, status, verdict):
    succeed(*SAMPLE, "-o", "out.gguf", *merge)
    as_json, as_text = (run("verify", *SAMPLE, "--merged", "out.gguf", *flags) for flags in (["--json"], ["-v"]))
    assert (as_json.status, as_text.status, as_json.json["adapters"][0]["verdict"]) == (status, status, verdict)
    assert ("Verified" in as_text.out) == (status == 0)
    assert ("error: " in as_text.err) == (status == 1)


def test_a_process_without_output_streams_still_merges(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    assert main([*map(str, SAMPLE), "-o", "out.gguf", "--rounding", "nearest"]) == 0
    assert (tmp_path / "out.gguf").exists()


def test_several_models_go_into_a_folder_each_with_its_part(tmp_path):
    modules = {"wan_high": "blocks.0.self_attn.q", "wan_low": "blocks.0.self_attn.k"}
    shapes = {f"{module}.weight": (32, 32) for module in modules.values()}
    shapes |= {"head.modulation": (1, 2, 32), "blocks.0.cross_attn.norm_k.weight": (32,)}
    base = {name: normal(0, *shape) for name, shape in shapes.items()}
    for name, module in modules.items():
        write_gguf(tmp_path / f"{name}.gguf", base, architecture=None)
        write_safetensors(tmp_path / f"{name}_ink.safetensors", lora_pair(f"diffusion_model.{module}", 32, 32)[0])
    inputs = ["--diffusion-model", "wan_low.gguf", "--high-noise-diffusion-model", "wan_high.gguf"]
    inputs += ["-p", "a fox <lora:wan_low_ink:0.5><lora:|high_noise|wan_high_ink:0.5>", "-o", "both"]
    succeed(*inputs)
    succeed("verify", *inputs)
    change = 0.5 * lora_pair("any", 32, 32)[1]
    for name, module in modules.items():
        for key, stored in read_tensors(tmp_path / "both" / f"{name}.gguf").items():
            np.testing.assert_allclose(stored.values, base[key] + (change if module in key else 0), rtol=0, atol=1e-8)


def test_units():
    assert [size(count) for count in (0, 999, 999_600, 20_400_000_000)] == ["0 B", "999 B", "1 MB", "20.4 GB"]
    assert [duration(time) for time in (0.031, 1.26, 59.7, 125)] == ["0.03 s", "1.3 s", "1 min 00 s", "2 min 05 s"]
