"""The reference pages name exactly the public surface, so nothing joins it or leaves it unnoticed."""

import dataclasses
import inspect
import re
from typing import get_args, get_type_hints

import pytest

import lorabake
from lorabake._convert.adapter import Conversion
from lorabake._convert.layout import LayoutFile
from lorabake._errors import ErrorCode
from lorabake._inspect import AdapterFacts, ModelFacts
from lorabake._inspect.fit import Fit
from lorabake._model import ROLES
from lorabake._report import Stage, Verdict
from lorabake.cli._parser import _COMMANDS, build_parser
from lorabake.families.diffusion.tables import FAMILIES
from lorabake.families.language.architectures import ARCHITECTURES
from lorabake.families.language.towers import TOWERS
from lorabake.families.packed import PACKINGS
from support.manual import PAGES, ROOT, blocks, code, listed, prose, rows, sections, text_of

COMMAND = sections("docs/command.md")
PYTHON = sections("docs/python.md")
IN_MEMORY = sections("docs/in-memory.md")
LINK = re.compile(r"\]\(([^)#\s]*)#?([^)\s]*)\)")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in path:
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists(), path
            assert not anchor or anchor in sections(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert {path for path, _ in LINK.findall(text_of("README.md"))} >= set(PAGES[1:])


def test_the_commands_are_listed():
    assert {name.split()[-1] for name in listed(COMMAND["the-command"], "Command")} == _COMMANDS.keys()


@pytest.mark.parametrize("command", _COMMANDS)
def test_a_command_has_exactly_the_flags_of_the_tables_that_its_row_links_to(command):
    (row,) = (row for row in rows(COMMAND["the-command"], "Command") if f"lorabake {command}" in row[0])
    usages = [usage for _, anchor in LINK.findall(" ".join(row)) for usage in listed(COMMAND[anchor], "Flag")]
    flags = {flag for action in build_parser(command)._actions for flag in action.option_strings}
    assert {usage.split()[0] for usage in usages} == flags


def test_the_public_names_are_listed():
    assert sorted(listed(PYTHON["python-reference"], "Name")) == sorted(lorabake.__all__) == dir(lorabake)


@pytest.mark.parametrize(
    ("function", "page"),
    [
        *((function, "docs/python.md") for function in (lorabake.apply_lora, lorabake.verify, lorabake.Adapter)),
        *((function, "docs/in-memory.md") for function in (lorabake.apply_in_place, lorabake.Switcher)),
        *((function, "docs/in-memory.md") for function in (lorabake.Switcher.set, lorabake.Blocks)),
    ],
)
def test_signatures_are_shown_with_their_order_and_defaults(function, page):
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    signature = f"{function.__qualname__}{inspect.Signature(bare)}".replace("'", '"')
    shown = [" ".join(block.text.split()).partition(" ->")[0] for block in blocks(page) if block.language == "text"]
    assert signature in shown


def test_the_arguments_and_members_are_explained():
    assert listed(PYTHON["apply_lora"], "Argument") == list(inspect.signature(lorabake.apply_lora).parameters)
    members = [name for name in vars(lorabake.Switcher) if not name.startswith("_")]
    assert sorted(listed(IN_MEMORY["switcher"], "Member")) == sorted(members)


def record_in(annotation):
    return next(filter(dataclasses.is_dataclass, [annotation, *get_args(annotation)]), None)


@pytest.mark.parametrize(
    ("record", "text"),
    [
        (lorabake.Progress, PYTHON["progress"]),
        (lorabake.Report, PYTHON["report"]),
        (lorabake.Verification, PYTHON["verification"]),
        (AdapterFacts, COMMAND["json-of-an-adapter"]),
        (Fit, COMMAND["json-of-a-fit"]),
        (ModelFacts, COMMAND["json-of-a-model"]),
        (Conversion, COMMAND["convert"]),
        (LayoutFile, COMMAND["layout"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_fields_of_reports_are_listed(record, text):
    """A field that holds records names their fields, or links to where they are named."""
    fields = get_type_hints(record)
    assert sorted(listed(text, "Field")) == sorted(fields)
    for names, meaning in rows(text, "Field"):
        if (inner := record_in(fields[code(names)[0]])) and not LINK.search(meaning):
            assert [name for name in code(meaning) if name.islower()] == list(get_type_hints(inner))


@pytest.mark.parametrize(
    ("section", "heading", "values"),
    [("errors", "`code`", ErrorCode), ("progress", "Stage", Stage), ("report", "`verdict`", Verdict)],
)
def test_the_words_that_programs_compare_are_listed(section, heading, values):
    assert sorted(name.strip('"') for name in listed(PYTHON[section], heading)) == sorted(get_args(values))


def test_the_roles_are_listed():
    assert [role for row in rows(COMMAND["models"], "Flag") for role in code(row[1])] == list(ROLES)


def test_the_support_tables_are_whole():
    language = prose("docs/language-models.md")
    assert sorted(listed(language, "`general.architecture`")) == sorted(ARCHITECTURES)
    assert sorted(listed(language, "Projector type")) == sorted(TOWERS)
    assert set(listed(language, "Packed")) == {packing.packed for packing in PACKINGS}
    families = {name for row in rows(prose("docs/diffusion-models.md"), "Family") for name in row[0].split(", ")}
    assert {family.name for family in FAMILIES} - families == {"diffusion model", "Stable Diffusion"}
