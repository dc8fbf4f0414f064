"""The README and the pages under docs/, as text to be tested."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page):
    return [Block(*found) for found in _FENCE.findall(text_of(page))]


def prose(page):
    return _FENCE.sub("", text_of(page))


def commands(block):
    """The words of each command in a block of shell, or after the prompts of a block that shows output too."""
    lines = block.text.replace("\\\n", " ").splitlines()
    if block.language == "console":
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    elif block.language != "sh":
        lines = [line for line in lines if not block.language and line.startswith("lorabake ")]
    parts = (part for line in lines for part in line.split(" && "))
    return [words for part in parts if (words := shlex.split(part, comments=True))]


def sections(page):
    """Each heading's own text, by the anchor that GitHub gives it."""
    _, *pieces = re.split(r"^#+ (.*)$", prose(page), flags=re.MULTILINE)
    anchors = (re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in pieces[::2])
    return dict(zip(anchors, pieces[1::2], strict=True))


def rows(text, first_heading):
    """The cells of every table whose first column has this heading."""
    tables = re.findall(rf"^\| {re.escape(first_heading)} \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in "".join(tables).splitlines()]


def code(text):
    return re.findall(r"`([^`]+)`", text)


def listed(text, first_heading):
    """What such tables name in their first column."""
    return [name for row in rows(text, first_heading) for name in code(row[0])]
