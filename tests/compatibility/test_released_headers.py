"""The C headers still declare all that those of 0.1.0 did. v0.1.0/ holds that release's headers, and is never edited.

`pytest --native` runs v0.1.0/program.c, which is compiled against them, on the current library.
"""

import re
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "v0.1.0"
CURRENT = Path(__file__).parents[2] / "csrc" / "include"

DECLARATIONS = {
    "function": r"(?:LORABAKE_API|static inline) ([^#;{}()]+\([^;{}]*\)) ?[;{]",
    "constant": r"(LORABAKE_\w+ = \d+|#define LORABAKE_\w+ \d+)",
    "alias": r"typedef [^;{}]+;",
}


def code_of(header):
    """The header without comments, on one line."""
    return " ".join(re.sub(r"/\*.*?\*/", " ", header.read_text(), flags=re.DOTALL).split())


def structs_of(header):
    found = re.findall(r"typedef struct (\w+) \{([^}]*)\}", code_of(header))
    return {name: [field.strip() for field in body.split(";")[:-1]] for name, body in found}


@pytest.mark.parametrize(
    ("header", "kind", "count"),
    [
        ("lorabake.h", "function", 19),
        ("lorabake.h", "constant", 23),
        ("lorabake.h", "alias", 4),
        ("lorabake_ggml.h", "function", 2),
    ],
)
def test_every_declaration_stands(header, kind, count):
    released, current = (
        set(re.findall(DECLARATIONS[kind], code_of(folder / header))) for folder in (RELEASED, CURRENT)
    )
    assert len(released) == count
    assert released <= current


def test_only_structs_that_state_their_size_grow_and_only_at_the_end():
    released, current = structs_of(RELEASED / "lorabake.h"), structs_of(CURRENT / "lorabake.h")
    assert len(released) == 5
    for name, fields in released.items():
        may_grow = fields[0] == "size_t struct_size"
        assert (current[name][: len(fields)] if may_grow else current[name]) == fields
