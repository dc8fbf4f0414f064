"""lorabake-merge, beside the Python command with the same arguments."""

import json
import os
import signal
import subprocess

import pytest

from support import command
from support.diffusion_adapters import kohya_pair
from support.diffusion_models import clip, flux1, random_weights
from support.files import write_safetensors
from support.merging import contents, gguf_metadata, llama_gguf, up_adapter
from support.native import SAME_ARITHMETIC


@pytest.fixture
def native(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in SAME_ARITHMETIC.items():
        monkeypatch.setenv(name, value)
    llama_gguf(tmp_path / "base.gguf")
    for seed, name in enumerate(("ink", "a,b:1 墨")):
        up_adapter(tmp_path / name, seed=seed)

    def run(*arguments, **options):
        options = options or {"capture_output": True}
        return subprocess.run([build.program("lorabake-merge"), *arguments], check=False, encoding="utf-8", **options)

    return run


def merged(path):
    return [(one["name"], one["strength"]) for one in json.loads(gguf_metadata(path)["lorabake.merged"])["adapters"]]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--lora", "ink", "-t", "-1"], [("ink", 1)]),
        (["--lora=ink,a,b:1 墨", "--strength", "0.5"], [("ink", 0.5), ("a,b:1 墨", 0.5)]),
        (["--lora", '"a,b:1 墨",ink'], [("a,b:1 墨", 1), ("ink", 1)]),
        (["--lora-scaled", "ink", "-0.8", "--lora", "ink"], [("ink", -0.8), ("ink", 1)]),
        (["--lora-scaled", "ink:0.8,a,b:1 墨:2e-1"], [("ink", 0.8), ("a,b:1 墨", 0.2)]),
        (["-p", "a <b> cat<lora:ink:0.5>, <lora:ink>", "--lora-model-dir", "."], [("ink", 1.5)]),
    ],
)
def test_the_flags_of_llama_cpp_and_stable_diffusion_cpp(native, library, tmp_path, arguments, expected):
    done = native("-m", "base.gguf", *arguments, "-o", "c.gguf")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("present\nWrote c.gguf\n")
    assert merged(tmp_path / "c.gguf") == expected
    library.apply_lora(
        tmp_path / "base.gguf", [(tmp_path / name, one) for name, one in expected], tmp_path / "python.gguf"
    )
    assert (tmp_path / "c.gguf").read_bytes() == (tmp_path / "python.gguf").read_bytes()
    command.succeed("-m", "base.gguf", *arguments, "-o", "command.gguf")
    assert merged(tmp_path / "command.gguf") == expected


def test_events_are_those_of_the_python_command(native):
    arguments = ("-m", "base.gguf", "--lora", "ink", "--rounding", "nearest", "--events", "-o", "out.gguf", "--force")
    ours, theirs = (
        [*map(json.loads, text.splitlines())] for text in (native(*arguments).stdout, command.run(*arguments).out)
    )
    assert {(event["event"], *event) for event in ours} == {(event["event"], *event) for event in theirs}
    assert [event["event"] for event in ours[-3:]] == ["progress", "warning", "report"]
    assert ours[-3]["done"] == ours[-3]["total"] == theirs[-3]["total"]
    assert "Leave --rounding at its default" in ours[-2]["message"]
    assert ours[-1]["report"]["warnings"] == [ours[-2]["message"]]
    for field in ("output", "model_name", "family", "rounding", "backend", "bytes_in", "bytes_out"):
        assert ours[-1]["report"][field] == theirs[-1]["report"][field]


@pytest.mark.parametrize(
    ("arguments", "status", "code", "words"),
    [
        (["--lora", "ink", "-o", "base.gguf", "--force"], 1, "output_exists", "base.gguf"),
        (["--lora", "ink", "-o", "earlier.gguf"], 1, "output_exists", "with --force"),
        (["--lora", "ink", "-o", "ink/adapter_model.gguf", "--imatrix", "none"], 1, "not_found", "none"),
        (["--lora", 'gone\x1b"', "-o", "c.gguf"], 1, "not_found", r"gone\x1b"),
        (["--lora", "ink", "-o", "c.safetensors"], 2, "invalid_argument", "ends in .gguf"),
        (
            ["--lora", "ink", "-o", "c.gguf", "--type", "q8_0"],
            2,
            "invalid_argument",
            "--type needs the lorabake command",
        ),
        (["--lora", "ink", "-o", "c.gguf", "--role", "t5xxl"], 2, "invalid_argument", "no such model"),
        (["--lora", "ink", "-o", "c.gguf", "-m", "base.gguf"], 2, "invalid_argument", "given twice"),
        (["--lora", "ink,", "-o", "c.gguf"], 2, "invalid_argument", "empty file name"),
        (["--lora-scaled", "ink:0,8", "-o", "c.gguf"], 2, "invalid_argument", "not a number"),
        (["--lora-scaled", "ink", "-o", "c.gguf"], 2, "invalid_argument", "FILE:STRENGTH"),
        (["-p", "<LoRA:ink:1>", "-o", "c.gguf"], 2, "invalid_argument", "malformed tag"),
        (["-p", "<lora:ink:1", "-o", "c.gguf"], 2, "invalid_argument", "malformed tag"),
        (["--lora", "ink"], 2, "invalid_argument", "-o PATH"),
        (["--lora"], 2, "invalid_argument", "needs a value"),
    ],
)
def test_a_refusal_changes_nothing(native, tmp_path, arguments, status, code, words):
    (tmp_path / "earlier.gguf").write_text("earlier")
    before = contents(tmp_path)
    done = native("--events", "-m", "base.gguf", *arguments)
    last = json.loads(done.stdout.splitlines()[-1])
    assert (done.returncode, last["event"], last["code"]) == (status, "error", code)
    assert words in last["message"]
    assert done.stderr == f"error: {last['message']}\n"
    assert contents(tmp_path) == before


def test_a_pipeline_goes_into_a_folder(native, tmp_path):
    write_safetensors(tmp_path / "flux.safetensors", random_weights(flux1()))
    write_safetensors(tmp_path / "clip.safetensors", random_weights(clip()))
    tensors = kohya_pair("lora_te1_text_model_encoder_layers_0_self_attn_q_proj", (32, 32))[0]
    write_safetensors(
        tmp_path / "a.safetensors", tensors | kohya_pair("lora_unet_double_blocks_0_img_attn_proj", (32, 32))[0]
    )
    denoiser = ("--diffusion-model", "flux.safetensors", "--lora", "a.safetensors")
    assert "Give that model too, with --clip_l." in native(*denoiser, "-o", "alone.safetensors").stderr
    report = json.loads(native(*denoiser, "--clip_l", "clip.safetensors", "-o", "c", "--json").stdout)
    assert (report["output"], report["warnings"]) == ("c", [])
    assert (
        {tensor["file"] for tensor in report["tensors"]}
        == contents(tmp_path / "c").keys()
        == {"flux.safetensors", "clip.safetensors"}
    )


def test_a_reader_of_events_cancels_by_leaving(native, tmp_path):
    before, (reader, writer) = contents(tmp_path), os.pipe()
    os.close(reader)
    done = native("-m", "base.gguf", "--lora", "ink", "-o", "c.gguf", "--events", stdout=writer)
    os.close(writer)
    assert done.returncode == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.usefixtures("native")
def test_a_signal_removes_the_unfinished_output(build, tmp_path, number):
    """The pipe is full, so the command waits at its first event, after it has begun its output."""
    before, (reader, writer) = contents(tmp_path), os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(2**22))
    os.set_blocking(writer, True)
    arguments = [build.program("lorabake-merge"), "-m", "base.gguf", "--lora", "ink", "-o", "c.gguf", "--events"]
    with subprocess.Popen(arguments, stdout=writer) as process, os.fdopen(reader, "rb") as events:
        os.close(writer)
        while process.poll() is None and not any(tmp_path.glob(".lorabake-*")):
            os.sched_yield()
        process.send_signal(number)
        assert b'"code": "cancelled"' in events.read()
    assert process.returncode == 128 + number
    assert contents(tmp_path) == before
