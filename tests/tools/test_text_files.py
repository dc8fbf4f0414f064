"""Reading the text to calibrate or measure on, and what is refused before any model runs."""

import json
import sys

import pytest

from lorabake import LorabakeError, apply_lora, verify
from lorabake._calibrate import texts
from lorabake._calibrate.texts import read_corpus
from support.command import SAMPLE, SAMPLE_MODEL, run
from support.merging import hf_folder, up_adapter

EXCHANGE = [("system", "Be brief."), ("user", "Où?\nHere"), ("assistant", "Là.")]
SHARE_GPT = {"system": "system", "user": "human", "assistant": "gpt"}
FORMS = {
    "messages": {"messages": [{"role": role, "content": text} for role, text in EXCHANGE], "text": "stale"},
    "parts": {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in EXCHANGE]},
    "ShareGPT": {"conversations": [{"from": SHARE_GPT[role], "value": text} for role, text in EXCHANGE]},
    "Alpaca": {"system": "Be brief.", "instruction": "Où?", "input": "Here", "output": "Là.", "text": None},
}
CONTAINERS = {
    "lines.jsonl": (lambda record: f"{json.dumps(record)}\r\n\r\n{json.dumps(record, ensure_ascii=False)}", [1, 3]),
    "list.json": (lambda record: f"\ufeff[\n{json.dumps(record)},\n{json.dumps(record)}\n]\n", [2, 3]),
    "unnamed.txt": (lambda record: json.dumps(record, indent=1), [1]),
}


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_dialogue(tmp_path, form, name):
    write, lines = CONTAINERS[name]
    (tmp_path / name).write_bytes(write(FORMS[form]).encode())
    passages = read_corpus(tmp_path / name).passages
    assert [passage.line for passage in passages] == lines
    for passage in passages:
        assert [(turn["role"], turn["content"]) for turn in passage.turns] == EXCHANGE


@pytest.mark.parametrize(
    ("name", "content", "passages"),
    [
        ("a.txt", "\ufeff[1] One\r\n{two}\r", ["[1] One\n{two}\n"]),
        ("a.jsonl", '{"text": "a\u2028b", "instruction": "c"}\n{"text": " "}\n"d"', ["a\u2028b", "d"]),
    ],
)
def test_plain_text(tmp_path, name, content, passages):
    (tmp_path / name).write_bytes(content.encode())
    assert read_corpus(tmp_path / name).passages == passages


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.json", b"[ ]", "holds no text"),
        ("a.txt", b"a" * 10_001, "over the limit of 10,000 bytes.* a sample"),
        ("a.json", b"[" + b'"",' * 3100 + b'""]', "over the limit of 3,000 values"),
        ("a.txt", "é".encode("utf-16"), "Save it as UTF-8"),
        ("a.csv", b"text\na", "is a table"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2, is not valid JSON"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "line 2, is not valid JSON"),
        ("a.json", b'[{"text": "a"},\n', "line 2, is not valid JSON"),
        ("a.json", b'["a"]\n["b"]', "line 2, is not valid JSON"),
        ("a.json", b"[" * 2900, "nested too deeply|not valid JSON"),
        ("a.jsonl", b'"a"\n\n{"body": "b"}', 'line 3: a record needs .* only "body"'),
        ("a.jsonl", b'"a"\n7', "line 2: a record must be"),
        ("a.jsonl", b'{"text": ["a"]}', 'line 1: "text" must be text'),
        ("a.jsonl", b'"a"\n"\\ud800"', "line 2: .* half of a character"),
        ("a.jsonl", b'{"instruction": "a"}', 'line 1: "output" must be text'),
        ("a.jsonl", b'{"messages": []}', "line 1: a dialogue must be"),
        ("a.jsonl", b'{"messages": [{"role": "narrator", "content": "a"}]}', 'line 1: .* not "narrator"'),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: a turn needs text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used(tmp_path, monkeypatch, name, content, words):
    monkeypatch.setattr(texts, "MAX_TEXT_BYTES", 10_000)
    monkeypatch.setattr(texts, "MAX_TEXT_VALUES", 3000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LorabakeError, match=words):
        read_corpus(tmp_path / name)


@pytest.mark.parametrize(
    ("command", "flags"),
    [("verify", ("--merged", SAMPLE_MODEL, "--text", __file__)), ("merge", ("--dry-run", "--calibrate", "auto"))],
)
def test_without_the_extra_the_message_says_how_to_install_it(monkeypatch, command, flags):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    monkeypatch.setitem(sys.modules, "threadpoolctl", None)
    outcome = run(command, *SAMPLE, *flags)
    assert outcome.status == 1
    assert "pip install 'lorabake[calibrate]'" in outcome.err


def test_only_a_model_of_llama_cpp_can_be_run(tmp_path):
    model, adapter = hf_folder(tmp_path / "base"), up_adapter(tmp_path / "style")[0]
    with pytest.raises(LorabakeError, match="not a language model in its GGUF format"):
        verify(model, adapter, model, text=__file__)
    with pytest.raises(LorabakeError, match="not a language model in its GGUF format"):
        apply_lora(model, adapter, tmp_path / "merged", calibrate="auto")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--calibrate-tokens", 512), "use --calibrate auto"),
        (("--calibrate", "auto", "--calibrate-tokens", 255), "from 256 to"),
        (("--calibrate", "auto", "--rounding", "nearest"), "Use --rounding auto"),
    ],
)
def test_options_that_calibration_cannot_follow(flags, words):
    outcome = run(*SAMPLE, "--dry-run", *flags)
    assert outcome.status == 2
    assert words in outcome.err
