"""The shape of the source: imports and includes run one way, and a path shows whether it is private."""

import ast
import graphlib
import re
import sys
from collections import defaultdict
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest
from lorabake_tables import rows

ROOT = Path(__file__).parents[2]
PACKAGE, CORE = ROOT / "python" / "lorabake", ROOT / "csrc"

# A layer may use only those before it. Names that share an entry may not use each other.
LAYERS = {
    "python": [
        "_core", "_base", "_models", "_adapters", "_merge", "_output", "_calibrate", "_tools",
        "_api", "__init__", "_cli", "cli", "__main__",
    ],
    "c++": [
        "include", "base", "formats", "layout", "quant", "device", "adapter", "checks", "merge", "output", "tables",
        "models", "families", "trainers", "plan", "bindings c_api command",
    ],
}  # fmt: skip


def module_of(path, root):
    """A module is the parts of its path, without the suffix."""
    return path.relative_to(root).with_suffix("").parts


@cache
def imports():
    """For each Python module, the dotted names that it imports anywhere: in functions and for type checkers too."""
    found = {}
    for path in PACKAGE.rglob("*.py*"):
        if path.suffix in (".py", ".pyi"):
            module = module_of(path, PACKAGE)
            names = found[module] = set()
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    names |= {alias.name for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    source = resolve_name("." * node.level + (node.module or ""), ".".join(("lorabake", *module[:-1])))
                    names |= {f"{source}.{alias.name}" for alias in node.names}
    return found


def defining_module(name):
    """The longest start of a dotted name that is a module, or a package's `__init__`."""
    parts = tuple(name.split(".")[1:])
    starts = (parts[:length] for length in range(len(parts), -1, -1))
    return next(module for start in starts for module in (start, (*start, "__init__")) if module in imports())


def python_graph():
    return {
        module: {defining_module(name) for name in names if name.partition(".")[0] == "lorabake"}
        for module, names in imports().items()
    }


def cpp_graph():
    """A header and its source file are one module. Includes of ours are named from csrc/, or are public headers."""
    graph = defaultdict(set)
    for path in CORE.rglob("*"):
        if path.suffix in (".h", ".cpp", ".cu"):
            names = re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text("utf-8"), re.MULTILINE)
            places = (folder / name for name in names for folder in (CORE, CORE / "include", path.parent))
            graph[module_of(path, CORE)] |= {module_of(p.resolve(), CORE.resolve()) for p in places if p.is_file()}
    return graph


GRAPHS = {"python": python_graph, "c++": cpp_graph}


def edges(language):
    return sorted((user, used) for user, all_used in GRAPHS[language]().items() for used in all_used if used != user)


@pytest.mark.parametrize("language", LAYERS)
def test_a_layer_uses_only_earlier_ones(language):
    rank = {name: index for index, names in enumerate(LAYERS[language]) for name in names.split()}
    assert {module[0] for module in GRAPHS[language]()} <= rank.keys()
    crossing = [(user, used) for user, used in edges(language) if user[0] != used[0]]
    assert crossing
    backward = [f"{'/'.join(user)} -> {'/'.join(used)}" for user, used in crossing if rank[used[0]] >= rank[user[0]]]
    assert not backward, "\n".join(backward)


@pytest.mark.parametrize("language", LAYERS)
def test_the_modules_and_subfolders_of_a_folder_form_no_cycle(language):
    folders = defaultdict(graphlib.TopologicalSorter)
    for user, used in edges(language):
        depth = next(index for index, (one, other) in enumerate(zip(user, used, strict=False)) if one != other)
        folders[user[:depth]].add(user[depth], used[depth])
    cycles = []
    for folder, sorter in folders.items():
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycles.append(f"in {'/'.join(folder)}/: {' -> '.join(reversed(error.args[1]))}")
    assert not cycles, "\n".join(cycles)


def test_the_native_command_uses_the_c_api_alone():
    assert {used[0] for user, used in edges("c++") if user[0] == "command"} == {"command", "include"}


def test_the_core_has_the_tables_as_they_are_written():
    assert rows.PATH.read_text("utf-8") == rows.generated(), "Run python -m lorabake_tables"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_only_the_first_part_of_a_private_path_has_the_underscore():
    assert {module[0] for module in imports() if not is_private(module[0])} == {"__init__", "__main__", "cli"}
    assert [module for module in imports() if any(map(is_private, module[1:]))] == []


def test_no_module_imports_a_private_name_of_another():
    ours = {name for names in imports().values() for name in names if name.startswith("lorabake.")}
    assert sorted(name for name in ours if any(map(is_private, name.split(".")[2:]))) == []


def test_the_package_imports_exactly_the_libraries_that_it_declares():
    declared = re.findall(
        r"^(?:dependencies|hub|plot|calibrate) = \[(.*)\]", (ROOT / "pyproject.toml").read_text(), re.MULTILINE
    )
    at_run_time = (names for module, names in imports().items() if module != ("_core",))  # which is a stub
    imported = {name.partition(".")[0] for names in at_run_time for name in names}
    assert imported - {"lorabake", *sys.stdlib_module_names} == {
        name.removesuffix("-python").replace("-", "_") for name in re.findall(r'"([\w-]+)[^"]*"', "".join(declared))
    }
