"""Users' JSON, as editors and shells save it."""

import json

import pytest

from lorabake import LorabakeError
from lorabake._base.json_files import read_json

DOCUMENT = {"r": 8, "lora_alpha": 0.5, "base": "C:\\modèles\\été"}
TEXT = json.dumps(DOCUMENT, indent=2, ensure_ascii=False)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    (tmp_path / "c.json").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_json(tmp_path / "c.json") == DOCUMENT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"r": 8,\n "lora_alpha": ', "cut short at line 2"),
        (b'{"r": 8,\n "use_dora": False}', "line 2, column 14, near 'False}'"),
        (b'{"r": 8, "r": 16}', "'r' twice"),
        (b'{"r": 8,\n}', "comma after its last entry"),
        (b'{"r": 8 // rank\n}', "comment at line 1"),
        (b"[1]", "JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"[" * 200_000, "nested too deeply"),
        (b"PK\3\4\0\0\xff\xfe", "not text"),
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


def test_a_missing_file(tmp_path):
    with pytest.raises(LorabakeError) as raised:
        read_json(tmp_path / "c.json")
    assert raised.value.code == "not_found"
