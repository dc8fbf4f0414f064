"""From a command line to the API's arguments."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lorabake
from lorabake._cli import inputs
from lorabake._cli.parser import build_parser
from support.command import EXAMPLES, run, succeed

COMMANDS = ["merge", "inspect", "verify", "convert", "layout"]


@pytest.fixture(autouse=True)
def _work_in_a_folder_of_adapters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loras" / "ink").mkdir(parents=True)
    (tmp_path / "loras" / "peft").mkdir()
    for name in ["a,b.gguf", "loras/ink.safetensors", "loras/turbo v1.5.pt", "loras/x.gguf", "loras/x.safetensors"]:
        (tmp_path / name).touch()


def adapters(*arguments):
    return inputs.adapters(build_parser("merge").parse_args(arguments))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--lora", "a", "--lora-scaled", "b:2", "--lora", "c"], [("a", 1), ("b", 2), ("c", 1)]),
        (["--lora", "a,b"], [("a", 1), ("b", 1)]),
        (["--lora", "c,a,b.gguf,d"], [("c", 1), ("a,b.gguf", 1), ("d", 1)]),
        (["--lora", '"x,y",z'], [("x,y", 1), ("z", 1)]),
        (["--lora", r"C:\é x\a.gguf"], [(r"C:\é x\a.gguf", 1)]),
        (["--lora-scaled", "a", "-0.5"], [("a", -0.5)]),
        (["--lora-scaled", "a:1,b", "2"], [("a:1,b", 2)]),
        (["--lora-scaled", "a:.5,b:-1e-1"], [("a", 0.5), ("b", -0.1)]),
        (["--lora-scaled", r"C:\a,b:0.5,D:/12:30/c:2"], [(r"C:\a,b", 0.5), ("D:/12:30/c", 2)]),
        (["--lora-scaled", '"x,y:0.5",z:2'], [("x,y", 0.5), ("z", 2)]),
        (["--strength", "0.5", "--lora", "a", "--lora-scaled", "b:3"], [("a", 0.5), ("b", 1.5)]),
    ],
)
def test_llama_cpp_spellings(arguments, expected):
    assert [(adapter.source, adapter.strength) for adapter in adapters(*arguments)] == expected


def test_prompt_tags():
    prompt = "a cat <lora:turbo v1.5>, <b> <lora:ink:0.5> <lora:|high_noise|ink:-1><lora:x:2><lora:ink:.25><lora:peft>"
    found = adapters("-p", prompt, "--lora-model-dir", "loras")
    assert [(Path(adapter.source).name, adapter.strength, adapter.role) for adapter in found] == [
        ("turbo v1.5.pt", 1, None),
        ("ink.safetensors", 0.75, None),
        ("ink.safetensors", -1, "high_noise_diffusion_model"),
        ("x.gguf", 2, None),
        ("peft", 1, None),
    ]


def test_a_tag_may_hold_an_absolute_path(tmp_path):
    (adapter,) = adapters("-p", f"<lora:{tmp_path / 'loras' / 'ink'}:2>", "--lora-model-dir", "elsewhere")
    assert (Path(adapter.source), adapter.strength) == (tmp_path / "loras" / "ink.safetensors", 2)


@pytest.mark.parametrize(
    "tag",
    ["<lora:ink:abc>", "<lora:ink:>", "<lora::1>", "<lora:ink:1", "<lora:ink:0.8:0.5>", "<lora:|low_noise|ink:1>",
     "<lora:ink:nan>", "<LORA:ink:1>", "<lyco:ink:1>", "<lora ink>", "<lora:ink:1 <lora:x:1>", "<lora:ink:0,8>"],
)  # fmt: skip
def test_a_malformed_tag_is_an_error_even_beside_a_good_one(tag):
    outcome = run("-m", "model.gguf", "--lora-model-dir", "loras", "-p", f"<lora:x:1> {tag}")
    assert outcome.status == 2
    assert "malformed tag" in outcome.err


@pytest.mark.parametrize("name", ["absent", r"C:\loras\absent"])
def test_a_tag_without_a_file_is_an_error(name):
    outcome = run("-m", "model.gguf", "-p", f"<lora:{name}:1>", "--json")
    assert (outcome.status, outcome.json["error"]["code"]) == (1, "not_found")
    assert name in outcome.err


def test_rules_and_roles_belong_to_the_adapter_before_them_or_to_all():
    line = r"--rules norm=0 --lora a --rules blk\.\d{1,2}\.=0.5,(?=q)=2 --role clip-l --lora b"
    first, second = adapters(*line.split())
    assert (first.rules, first.role) == (((r"blk\.\d{1,2}\.", 0.5), ("(?=q)", 2), ("norm", 0)), "clip_l")
    assert (second.rules, second.role) == ((("norm", 0),), None)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "No model"),
        ("-m m", "No adapter"),
        ("-m m -p cat --type q8_0", "No adapter"),
        ("-m m -m n --lora a", "twice"),
        ("-m m --lora a,", "empty file name"),
        ("-m m --lora-scaled a", "FILE:STRENGTH"),
        ("-m m --lora-scaled a:1,b", "FILE:STRENGTH"),
        ("-m m --lora-scaled a 1 2", "FILE:STRENGTH"),
        ("-m m --lora-scaled a:1 b:2", "not a number"),
        ("-m m --lora-scaled a:1e999", "not a number"),
        ("-m m --lora a --strength nan", "not a number"),
        ("-m m --lora a --rules attn", "REGEX=FACTOR"),
        ("-m m --lora a --rules (=1", "regular expression"),
        ("-m m --lora a --rounding up", "invalid choice"),
        ("-m m --lora a --dry", "unrecognized"),
        ("verify -m m --lora a", "--merged"),
    ],
)
def test_bad_usage_exits_with_2_and_says_so_in_json_too(line, words):
    outcome = run(*line.split(), "--json")
    assert (outcome.status, outcome.json["error"]["code"]) == (2, "invalid_argument")
    assert words in outcome.err


@pytest.mark.parametrize("choice", [{"rounding": "nearest"}, {"calibrate": "c", "calibrate_tokens": 1024}])
def test_every_keyword_of_the_api_is_reached_by_its_flag(monkeypatch, choice):
    keywords = set(list(inspect.signature(lorabake.apply_lora).parameters)[3:])
    calls = []

    def record(*arguments):
        calls.append(arguments)
        raise lorabake.LorabakeError("cancelled", "recorded")

    monkeypatch.setattr("lorabake._cli.merge.merge_files", record)
    texts = {"type": "q4_K", "merged_type": "f16", "tensor_type_rules": "a=q8_0", "imatrix": "i", **choice}
    texts |= {"backend": "cpu", "name_map": "n", "tokenizer_from": "t", "threads": 3}
    flags = [word for name, value in texts.items() for word in (f"--{name.replace('_', '-')}", value)]
    others = "-m m --mmproj p --clip_l c --lora a --strength 2 -o out --skip-unmatched --dry-run --force"
    flags.append("--keep-tokenizer")
    run(*others.split(), *flags)
    ((*arguments, given),) = calls
    assert arguments == [{"model": "m", "clip_l": "c", "mmproj": "p"}, [lorabake.Adapter("a", 2)], "out"]
    options = {name: getattr(given, name) for name in keywords - {"strength"}}
    assert callable(options.pop("progress"))
    unchosen = {"rounding": "auto", "calibrate": None, "calibrate_tokens": None}
    assert options.pop("keep_tokenizer") is True
    assert options == unchosen | texts | {"skip_unmatched": True, "dry_run": True, "overwrite": True}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_the_manual_has_every_flag(command):
    text = succeed(command, "--help").out
    manual = (EXAMPLES.parent / "docs" / "command.md").read_text(encoding="utf-8")
    assert "example" in text
    assert [flag for flag in re.findall(r"--[a-z][\w-]+", text) if flag not in manual] == []


@pytest.mark.parametrize(("flag", "start"), [("--help", "usage: lorabake"), ("--version", "lorabake 0.")])
def test_help_and_version_load_nothing_of_the_merge(flag, start):
    command = [sys.executable, "-X", "importtime", "-m", "lorabake", flag]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.stdout.startswith(start)
    assert "argparse" in imported
    assert not imported & {"numpy", "gguf", "lorabake._api", "lorabake._models", "lorabake._merge"}
