"""How adapters are spelt on a command line: llama.cpp's lists, stable-diffusion.cpp's prompt tags, and rules."""

import csv
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from lorabake._base.errors import LorabakeError

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# Whatever looks like the start of a tag must turn out to be one: a mistyped tag may not be dropped in silence.
_TAG_OR_TYPO = re.compile(r"<\s*(?:lora|lyco)\b[^<>]*>?", re.IGNORECASE)
_TAG = re.compile(
    rf"<lora:(?P<high_noise>\|high_noise\|)?(?P<name>(?:[A-Za-z]:[/\\])?[^:|>]+)(?::\s*(?P<strength>{_NUMBER})\s*)?>"
)
_TAG_EXTENSIONS = ("", ".gguf", ".safetensors", ".pt", ".ckpt")  # in stable-diffusion.cpp's order


class Choice(NamedTuple):
    source: str
    strength: float = 1.0
    role: str | None = None


def parse_number(text: str) -> float:
    if not re.fullmatch(_NUMBER, text.strip()) or not math.isfinite(float(text)):
        raise LorabakeError("invalid_argument", f"'{text}' is not a number such as 0.8.")
    return float(text)


def parse_list(text: str) -> list[Choice]:
    """`FILE,FILE`. A comma belongs to a path where that path exists, or where it is quoted as in CSV."""
    pieces = next(csv.reader([text])) if _is_quoted(text) else text.split(",")
    choices = []
    while pieces:
        count = next((n for n in range(len(pieces), 1, -1) if _exists(",".join(pieces[:n]))), 1)
        choices.append(Choice(",".join(pieces[:count])))
        pieces = pieces[count:]
    if not all(choice.source for choice in choices):
        raise LorabakeError("invalid_argument", f"--lora '{text}' holds an empty file name.")
    return choices


def _is_quoted(text: str) -> bool:
    return '"' in text and text.isprintable() and not _exists(text)


def parse_scaled(values: list[str]) -> list[Choice]:
    """`FILE STRENGTH`, or `FILE:STRENGTH,FILE:STRENGTH`."""
    if len(values) == 2 and values[0]:
        return [Choice(values[0], parse_number(values[1]))]
    text = " ".join(values)
    source, _, strength = text.rpartition(":")
    if len(values) == 1 and _exists(source):
        return [Choice(source, parse_number(strength))]
    pairs = _pairs(text, ":") if len(values) == 1 else None
    if not pairs:
        raise LorabakeError("invalid_argument", f"--lora-scaled takes FILE:STRENGTH or FILE STRENGTH, not '{text}'.")
    return [Choice(name if _exists(name) else name.replace('"', ""), number) for name, number in pairs]


def parse_rules(text: str) -> list[tuple[str, float]]:
    """`REGEX=FACTOR,REGEX=FACTOR`."""
    rules = _pairs(text, "=")
    if not rules:
        raise LorabakeError("invalid_argument", f"--rules takes REGEX=FACTOR,... such as 'attn_k=0', not '{text}'.")
    return rules


def _pairs(text: str, separator: str) -> list[tuple[str, float]] | None:
    """Only a comma after a number ends a pair, so paths and regular expressions may hold commas and the separator."""
    pair = re.compile(rf'(.+?){separator}({_NUMBER})"?(?:,|\Z)', re.DOTALL)
    pairs, position = [], 0
    while position < len(text):
        match = pair.match(text, position)
        if not match:
            return None
        pairs.append((match[1], parse_number(match[2])))
        position = match.end()
    return pairs


def parse_prompt(prompt: str, folder: str) -> list[Choice]:
    """The tags of a prompt, in order. Tags for one file add their strengths, as in stable-diffusion.cpp."""
    strengths: dict[tuple[str, str | None], float] = {}
    for text in _TAG_OR_TYPO.findall(prompt):
        tag = _TAG.fullmatch(text)
        if not tag:
            remedy = "write <lora:NAME>, <lora:NAME:STRENGTH> or <lora:|high_noise|NAME:STRENGTH>"
            raise LorabakeError("invalid_argument", f"The prompt holds the malformed tag '{text}': {remedy}.")
        key = (_find(tag["name"], folder), "high_noise_diffusion_model" if tag["high_noise"] else None)
        strengths[key] = strengths.get(key, 0.0) + parse_number(tag["strength"] or "1")
    return [Choice(source, strength, role) for (source, role), strength in strengths.items()]


def _find(name: str, folder: str) -> str:
    candidates = [Path(folder, name + extension) for extension in _TAG_EXTENSIONS]
    # Trainers leave a folder of samples under the same name as the adapter, so files come first.
    found = [*filter(os.path.isfile, candidates), *filter(os.path.isdir, candidates[:1])]
    if not found:
        tried = f"neither '{candidates[0]}' nor that with {', '.join(_TAG_EXTENSIONS[1:])} exists"
        raise LorabakeError("not_found", f"No adapter for <lora:{name}>: {tried}. Check --lora-model-dir.")
    return str(found[0])


def _exists(path: str) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on an overlong name, and takes "" for ".")
