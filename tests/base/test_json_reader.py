"""Users' JSON and text files."""

import json

import pytest

from lorabake import LorabakeError
from lorabake._base.json_files import read_json, read_text

DOCUMENT = {"r": 8, "lora_alpha": 0.5, "base": "C:\\modèles\\été"}
TEXT = json.dumps(DOCUMENT, indent=2, ensure_ascii=False)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    (tmp_path / "c.json").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_json(tmp_path / "c.json") == DOCUMENT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"r": 8,\n "lora_alpha": ', "not valid JSON.*line 2 column 16"),
        (b'{"r": 8,\n "use_dora": False}', "not valid JSON.*line 2 column 14"),
        (b'{"r": 8, "r": 16}', "'r' twice"),
        (b'{"r": 8,\n}', "not valid JSON.*line [12] column"),
        (b'{"r": 8 // rank\n}', "not valid JSON.*line 1 column 9"),
        (b"[1]", "JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"[" * 200_000, "nested too deeply"),
        (b"PK\3\4\0\0\xff\xfe", "not text"),
        (TEXT.encode("cp1252"), "not text: byte 51 is not valid UTF-8. Save it as UTF-8"),
        (b'{"base": "\xed\xa0\x80"}', "half of a character"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_message_names_the_file_and_the_cause(tmp_path, content, message):
    (tmp_path / "c.json").write_bytes(content)
    with pytest.raises(LorabakeError, match=f"c.json.*{message}") as raised:
        read_json(tmp_path / "c.json")
    assert raised.value.code == "invalid_config"


def test_size_is_checked_before_reading(tmp_path):
    (tmp_path / "c.json").write_text(TEXT, encoding="utf-8")
    with pytest.raises(LorabakeError, match="limit of 10 bytes"):
        read_json(tmp_path / "c.json", max_bytes=10)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_is_utf_8_with_any_line_ends(tmp_path, encoding):
    (tmp_path / "t.jinja").write_bytes("é\r\n{{ x }}\n".encode(encoding))
    assert read_text(tmp_path / "t.jinja", 100) == "é\n{{ x }}\n"


@pytest.mark.parametrize(("text", "encoding"), [("é", "cp1252"), ("é", "utf-16"), ("{{ x }}", "utf-16-le")])
def test_text_in_another_encoding_is_refused(tmp_path, text, encoding):
    (tmp_path / "t.jinja").write_bytes(text.encode(encoding))
    with pytest.raises(LorabakeError, match=r"t\.jinja is not text.*Save it as UTF-8"):
        read_text(tmp_path / "t.jinja", 100)


def test_a_missing_file(tmp_path):
    with pytest.raises(LorabakeError) as raised:
        read_json(tmp_path / "c.json")
    assert raised.value.code == "not_found"
