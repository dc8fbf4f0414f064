"""Edits to sound JSON documents, so that a fuzzer spends its time behind the syntax check."""

import json
import math

_CONSTANTS = (None, True, False, 0.5, -0.0, 4.0, 1e38, 1e308, 5e-324, math.nan, math.inf, 10**400, "", [], {})
_AWKWARD = (
    "\x1b[2J",
    "\x9b",
    "\u202e",
    "\n",
    "\0",
    "\ud800",
    "\udc80",
    "é",
    "😀",
    "²",
    "٣",
    "../",
    "/",
    "\\",
    "C:",
    ".",
)
_EXPRESSION_PARTS = (
    *(".*", ".+?", "(", ")", ")*", ")+", "(?:", "(?!", "(?<=", "(?i)", "(?P<a>", "|", "[", "]", "[^", "a-z", "^", "$"),
    *("{2}", "{0,99}", "{999}", "{", r"\d+", r"\.", r"\1", r"\b", r"\g<0>", r"\L<a>", r"\N", r"\X", "*+", "?"),
)
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")


def text(choices, words):
    kind = choices.below(8)
    if kind < 4:
        return choices.pick(words)
    if kind == 4:
        return choices.blob().decode(errors="replace")
    if kind == 5:
        return choices.pick((*words, "9", "a.")) * choices.pick((2, 30, 5000))
    parts = _AWKWARD if kind == 6 else _EXPRESSION_PARTS
    return "".join(choices.pick(words if choices.one_in(3) else parts) for _ in range(1 + choices.below(6)))


def value(choices, words, depth=0):
    kind = choices.below(12 if depth < 3 else 8)
    if kind < 3:
        return text(choices, words)
    if kind < 6:
        return choices.integer()
    if kind < 8:
        return json.loads(json.dumps(choices.pick(_CONSTANTS)))
    if kind < 10:
        return [value(choices, words, depth + 1) for _ in range(1 + choices.below(3))]
    if kind == 10:
        return {text(choices, words): value(choices, words, depth + 1) for _ in range(1 + choices.below(2))}
    levels = choices.pick((2, 30, 100, 600))
    return json.loads("[" * levels + "]" * levels)


def edited(choices, document, words):
    """A copy with one entry replaced, added, renamed or removed. `words` are names that mean something in it."""
    document = json.loads(json.dumps(document))
    owner = document
    while True:
        keys = list(owner) if isinstance(owner, dict) else range(len(owner))
        key = choices.pick(keys) if keys else None
        if key is None or not isinstance(owner[key], dict | list) or choices.one_in(4):
            break
        owner = owner[key]
    kind = choices.below(6) if keys else 3
    if kind < 3:
        owner[key] = value(choices, words)
    elif kind == 5:
        del owner[key]
    else:
        entry = value(choices, words) if kind == 3 else owner[key]
        if isinstance(owner, list):
            owner.append(entry)
        else:
            owner.pop(key if kind == 4 else None, None)
            owner[text(choices, words)] = entry
    return document


def encoded(choices, document):
    """As some editor saves it, and now and then damaged."""
    if not choices.one_in(8):
        return json.dumps(document).encode()
    content = json.dumps(document, ensure_ascii=False).encode(choices.pick(_ENCODINGS), "backslashreplace")
    return choices.damaged(content) if choices.one_in(2) else content
