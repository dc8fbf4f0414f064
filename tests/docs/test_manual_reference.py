"""The reference pages name exactly the public surface, so nothing joins it or leaves it unnoticed."""

import dataclasses
import inspect
import re
from typing import get_args, get_type_hints

import pytest
from lorabake_tables.diffusion import FAMILIES
from lorabake_tables.language import ollama
from lorabake_tables.language.architectures import ARCHITECTURES
from lorabake_tables.language.towers import TOWERS
from lorabake_tables.packings import PACKINGS

import lorabake
from lorabake._base.errors import ErrorCode
from lorabake._base.reports import Stage, Verdict
from lorabake._cli.parser import _COMMANDS, build_parser
from lorabake._models.view import ROLES
from lorabake._tools.convert.adapter import Conversion
from lorabake._tools.convert.layout import LayoutFile
from lorabake._tools.inspect import AdapterFacts, ModelFacts
from lorabake._tools.inspect.adapter import Fit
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


@pytest.mark.parametrize("page", PAGES)
def test_the_files_of_the_repository_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w./-])(?:\.ci|benchmarks|cmake|csrc|examples|python|tests)/[\w./-]*\w", text_of(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    files = [*(ROOT / "python").rglob("*.py"), *(ROOT / "csrc").rglob("*.cpp")]
    with_literals_joined = re.sub(r'"\s*\n\s*f?"', "", "".join(path.read_text("utf-8") for path in files))
    table = rows(prose("docs/troubleshooting.md"), "The message says")
    quotes = [quote for row in table for quote in re.findall(r'"(.+?)"', row[0])]
    assert quotes
    assert [quote for quote in quotes if quote not in with_literals_joined] == []


def test_the_readme_leads_to_every_page():
    assert {path for path, _ in LINK.findall(text_of("README.md"))} >= set(PAGES[1:])


def test_the_commands_are_listed():
    assert {name.split()[-1] for name in listed(COMMAND["the-command"], "Command")} == _COMMANDS.keys()


@pytest.mark.parametrize("command", _COMMANDS)
def test_a_command_has_exactly_the_flags_of_its_section_and_of_the_tables_that_its_row_links_to(command):
    (row,) = (row for row in rows(COMMAND["the-command"], "Command") if f"lorabake {command}" in row[0])
    own, *shared = (COMMAND[anchor] for _, anchor in LINK.findall(" ".join(row)))
    usages = [usage for text in shared for usage in listed(text, "Flag")]
    usages += [span for span in code(own) if span.startswith("-")]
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
        (lorabake.apply_to_copy, "docs/in-memory.md"),
    ],
)
def test_signatures_are_shown_with_their_order_and_defaults(function, page):
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    signature = f"{function.__qualname__}{inspect.Signature(bare)}".replace("'", '"')
    shown = [" ".join(block.text.split()).partition(" ->")[0] for block in blocks(page) if block.language == "text"]
    assert signature in [*shown, *code(prose(page))]


def test_the_arguments_and_members_are_explained():
    assert sorted(listed(PYTHON["apply_lora"], "Argument")) == sorted(inspect.signature(lorabake.apply_lora).parameters)
    members = [name for name in vars(lorabake.Switcher) if not name.startswith("_")]
    assert sorted(listed(IN_MEMORY["switcher"], "Member")) == sorted(members)


def record_in(annotation):
    return next(filter(dataclasses.is_dataclass, [annotation, *get_args(annotation)]), None)


def json_fields(report):
    """The rows of one report in the command's table, where a blank first cell continues the report above."""
    found, current = [], None
    for name, *cells in rows(COMMAND["json"], "Report of"):
        current = name or current
        if current == report:
            found.append(cells)
    return found


@pytest.mark.parametrize(
    ("record", "table"),
    [
        (lorabake.Report, rows(PYTHON["report"], "Field")),
        (lorabake.Verification, rows(PYTHON["verification"], "Field")),
        (AdapterFacts, json_fields("An adapter")),
        (Fit, json_fields("A fit")),
        (ModelFacts, json_fields("A model")),
        (Conversion, json_fields("`convert`")),
        (LayoutFile, json_fields("`layout`")),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_fields_of_reports_are_listed(record, table):
    """A field that holds records names their fields, or links to where they are named."""
    fields = get_type_hints(record)
    assert sorted(name for names, _ in table for name in code(names)) == sorted(fields)
    for names, meaning in table:
        inner = next(filter(None, (record_in(fields[name]) for name in code(names))), None)
        if inner and not LINK.search(meaning):
            assert [name for name in code(meaning) if name.islower()] == list(get_type_hints(inner))


def test_the_fields_of_progress_are_named():
    before_the_stages = PYTHON["progress"].partition("|")[0]
    assert sorted(code(before_the_stages)) == sorted(get_type_hints(lorabake.Progress))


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
    of_ollama = listed(prose("docs/ollama.md"), "Ollama's `general.architecture`")
    assert sorted(of_ollama) == sorted(ollama.OWN_NAMES.keys() | ollama.INNER_TOWERS.keys())
    assert sorted(listed(language, "Projector type")) == sorted(TOWERS)
    assert set(listed(language, "Packed")) == {packing.packed for packing in PACKINGS}
    families = {name for row in rows(prose("docs/diffusion-models.md"), "Family") for name in row[0].split(", ")}
    assert {family.name for family in FAMILIES} - families == {"diffusion model", "Stable Diffusion"}
