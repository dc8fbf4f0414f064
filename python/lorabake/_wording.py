"""Phrases that many messages share."""

from collections.abc import Collection


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_of(names: Collection[str]) -> str:
    """One name stands for them all, so that a message stays short."""
    return next(iter(names)) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."
