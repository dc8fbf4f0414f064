"""Training and held-out prose, from the documentation that ships inside Python."""

from pathlib import Path
from pydoc_data.topics import topics

HELD_OUT_EVERY = 8
SHORTEST_PARAGRAPH = 200


def write_text(output: Path, *, held_out: bool) -> None:
    paragraphs = [
        paragraph for index, paragraph in enumerate(_paragraphs()) if (index % HELD_OUT_EVERY == 0) == held_out
    ]
    output.write_text("\n\n".join(paragraphs), "utf-8")


def _paragraphs() -> list[str]:
    """Topics repeat each other, so duplicates go: one must not land in both texts."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if block[:1].isalpha())
    return list(dict.fromkeys(text for text in prose if len(text) >= SHORTEST_PARAGRAPH))
