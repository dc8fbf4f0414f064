"""The core names no flag, and every front end that can meet one of its remedy codes has words for it."""

import re
from pathlib import Path

from lorabake._base.remedies import WORDINGS
from support.input_table import flags_in

CSRC = Path(__file__).parents[2] / "csrc"
ONLY_FOR_C = {"convert_adapter", "use_command"}


def remedy_codes():
    """By the name of the constant."""
    header = (CSRC / "base/error.h").read_text(encoding="utf-8")
    constants = header.partition("namespace remedy {")[2].partition("}  // namespace remedy")[0]
    return dict(re.findall(r'(k\w+) = "(\w+)"', constants))


def test_python_words_the_codes():
    assert set(remedy_codes().values()) - {*WORDINGS, "in_words"} == ONLY_FOR_C


def test_the_c_library_words_the_codes():
    worded = re.findall(r"\{remedy::(k\w+),", (CSRC / "c_api/wording.cpp").read_text(encoding="utf-8"))
    assert {code for name, code in remedy_codes().items() if name not in worded} == {"grow_folder"}


def test_no_string_of_the_core_names_a_flag():
    assert flags_in("pass --imatrix or -m, or run `lorabake convert --lora A`") == ["--imatrix", "-m"]
    sources = [path for pattern in ("*.h", "*.cpp", "*.cu") for path in CSRC.rglob(pattern)]
    sources = [path for path in sources if path.parent.name != "command" and path.name != "layout.cpp"]  # absent_flag
    strings = [text for path in sources for text in re.findall(r'"((?:[^"\\\n]|\\.)*)"', path.read_text("utf-8"))]
    assert any("lorabake convert" in text for text in strings)
    assert [text for text in strings if flags_in(text)] == []
