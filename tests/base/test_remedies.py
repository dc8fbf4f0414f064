"""Each front end words a remedy in terms that its own caller can follow."""

import ast
import inspect
import pickle
import re
from pathlib import Path

import pytest

import lorabake
from lorabake._base.errors import LorabakeError
from lorabake._base.remedies import WORDINGS, Remedy, advise
from lorabake._models.view import ROLES
from support.command import succeed

FLAG = r"(?<![\w-])--[a-z][\w-]*"
PACKAGE = Path(lorabake.__file__).parent


def keywords(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters}


@pytest.mark.parametrize("code", WORDINGS)
def test_a_remedy_names_only_what_its_front_end_has(code):
    remedy = Remedy(code, "clip_l")
    command, files, arrays = map(remedy.worded, ("command", "files", "arrays"))
    flags = set(re.findall(FLAG, succeed("--help").out))
    assert set(re.findall(FLAG, command)) <= flags
    assert not re.search(FLAG, files + arrays)
    assert set(re.findall(r"(\w+)=", files)) <= keywords(lorabake.apply_lora, lorabake.Adapter)
    takes = lorabake.apply_lora if "apply_lora" in arrays else lorabake.apply_in_place
    assert set(re.findall(r"(\w+)=", arrays)) <= keywords(takes, lorabake.Adapter)


@pytest.mark.parametrize("role", ROLES)
def test_each_role_is_worded_as_its_flag(role):
    (flag,) = re.findall(FLAG, Remedy("give_model", role).worded("command"))
    assert flag in re.findall(FLAG, succeed("--help").out)


def test_every_code_in_the_source_has_a_wording():
    calls = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes())))
    remedies = [node for node in calls if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Remedy"]
    codes = {node.args[0].value for node in remedies if node.args and isinstance(node.args[0], ast.Constant)}
    assert "wider_type" in codes
    assert codes <= WORDINGS.keys()


def test_an_error_crosses_processes_with_its_remedy():
    error = pickle.loads(pickle.dumps(LorabakeError("output_exists", advise("It exists", Remedy("overwrite")))))
    assert (error.code, str(error)) == ("output_exists", "It exists. Replace it with overwrite=True.")
