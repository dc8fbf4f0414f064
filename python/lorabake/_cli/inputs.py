"""From parsed flags to the API's arguments."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from lorabake._base.adapter import Adapter
from lorabake._base.errors import LorabakeError
from lorabake._base.reports import ProgressCallback
from lorabake._cli.adapter_syntax import Choice, parse_list, parse_number, parse_prompt, parse_rules, parse_scaled
from lorabake._cli.parser import MODEL_FLAGS
from lorabake._merge.options import Options

_SETTINGS = ("rules", "role")


def optional_models(flags: Namespace) -> str | dict[str, str] | None:
    given = {role: getattr(flags, role) for role in MODEL_FLAGS if getattr(flags, role) is not None}
    return given["model"] if list(given) == ["model"] else given or None


def models(flags: Namespace) -> str | dict[str, str]:
    given = optional_models(flags)
    if given is None:
        raise LorabakeError("invalid_argument", "No model was given. Name one with -m PATH; --help has examples.")
    return given


def options(flags: Namespace, progress: ProgressCallback) -> Options:
    """Each flag goes to the option of its name, if the command has it."""
    given = {field.name: getattr(flags, field.name) for field in fields(Options) if hasattr(flags, field.name)}
    given["threads"] = max(flags.threads or 0, 0)  # llama.cpp and stable-diffusion.cpp take -1 for all cores too
    return Options(front_end="command", progress=progress, **given)


def adapters(flags: Namespace) -> list[Adapter]:
    """The adapters in the order given, each with `--strength` and the `--rules` and `--role` that belong to it."""
    for_all: list[tuple[str, str]] = []
    groups: list[tuple[list[Choice], list[tuple[str, str]]]] = []
    for flag, value in getattr(flags, "adapter_flags", ()):
        if flag not in _SETTINGS:
            groups.append((_choices(flag, value, flags.lora_model_dir or "."), []))
        elif groups and not groups[-1][0]:
            raise LorabakeError("invalid_argument", f"--{flag} follows a prompt that names no adapter.")
        else:
            (groups[-1][1] if groups else for_all).append((flag, value))
    overall = 1.0 if flags.strength is None else parse_number(flags.strength)
    # An adapter's own rules come first, since the first match wins.
    chosen = [_adapter(choice, overall, [*own, *for_all]) for choices, own in groups for choice in choices]
    if not chosen:
        raise LorabakeError("invalid_argument", "No adapter was given. Use --lora PATH, or <lora:NAME:1> tags in -p.")
    return chosen


def _choices(flag: str, value: Any, folder: str) -> list[Choice]:
    if flag == "prompt":
        return parse_prompt(value, folder)
    return parse_list(value) if flag == "lora" else parse_scaled(value)


def _adapter(choice: Choice, overall: float, settings: Sequence[tuple[str, str]]) -> Adapter:
    adapter = Adapter(choice.source, choice.strength * overall, role=choice.role)
    for flag, value in settings:
        if flag == "rules":
            adapter = replace(adapter, rules=[*adapter.rules, *parse_rules(value)])
        elif adapter.role is None:
            adapter = replace(adapter, role=value.replace("-", "_"))
    return adapter
