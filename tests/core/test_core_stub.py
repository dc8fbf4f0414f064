"""_core.pyi against the compiled module. mypy's stubtest cannot see pybind11's signatures, which are in docstrings."""

import ast
import re
from pathlib import Path

import pytest

from lorabake import _core

STUB = ast.parse(Path(_core.__file__).with_name("_core.pyi").read_text(encoding="utf-8"))


def members(node):
    variables = {each.target.id: each for each in node.body if isinstance(each, ast.AnnAssign)}
    return variables | {each.name: each for each in node.body if isinstance(each, ast.FunctionDef | ast.ClassDef)}


def public(names):
    return {name for name in names if not name.startswith("_")}


def stated_parameters(function):
    """As they would be written without types, and with no value after a default's `=`."""
    given = function.args
    required = len(given.args) - len(given.defaults)
    names = [each.arg + "=" * (index >= required) for index, each in enumerate(given.args)]
    keywords = [each.arg + "=" * bool(value) for each, value in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    return [*names, "*", *keywords] if keywords else names


def compiled_parameters(function):
    text = re.match(r"\w+\((.*)\) -> ", function.__doc__)[1]
    while re.search(r"\[[^][]*]", text):
        text = re.sub(r"\[[^][]*]", "", text)
    return [part.partition(":")[0] + "=" * (" = " in part) for part in text.split(", ") if part]


OWNERS = {"_core": (STUB, _core)} | {
    name: (node, getattr(_core, name)) for name, node in members(STUB).items() if isinstance(node, ast.ClassDef)
}


@pytest.mark.parametrize("owner", OWNERS)
def test_the_stub_has_the_same_names_and_parameters(owner):
    node, compiled = OWNERS[owner]
    stated = members(node)
    assert public(stated) == public(vars(compiled))
    for name, function in stated.items():
        if isinstance(function, ast.FunctionDef):
            assert stated_parameters(function) == compiled_parameters(getattr(compiled, name)), name
