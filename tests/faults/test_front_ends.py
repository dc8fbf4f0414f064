"""Python and the C library write under one lock and one set of rules."""

import json
import os
import signal

import gguf
import numpy as np
import pytest
from safetensors import safe_open

from lorabake import LorabakeError, apply_lora
from support import fault_jobs, fault_sweep, leftovers
from support.c_library import Library
from support.devices import built
from support.files import lora_pair, normal, read_tensors, write_gguf, write_safetensors
from support.merging import contents

SHAPE = (48, 64)
STALE = "modelspec.hash_sha256"
TENSORS = {"layer.weight": normal(1, *SHAPE), "other": normal(2, 5)}


@pytest.fixture
def library():
    return built("csrc/c_api/liblorabake.so")


@pytest.fixture
def writers(tmp_path, library):
    """Python's and C's way to write one merge."""
    base = write_gguf(tmp_path / "base.gguf", TENSORS, None)
    adapter = write_safetensors(tmp_path / "ink.safetensors", lora_pair("layer", *SHAPE)[0])

    def python(output, model=base, meanwhile=lambda: None, **options):
        apply_lora(model, adapter, output, progress=lambda _: meanwhile(), **options)

    def c(output, model=base, **options):
        Library(library).merge(model, [(adapter, 1.0)], output=output, **options)

    return {"python": python, "c": c}


def error_of(write, *arguments, **options):
    try:
        write(*arguments, **options)
    except LorabakeError as error:
        return error
    return None


@pytest.mark.parametrize(("first", "second"), [("python", "c"), ("c", "python"), ("c", "c")])
def test_writers_of_one_output_exclude_each_other(tmp_path, writers, first, second):
    before, output, errors = set(contents(tmp_path)), tmp_path / "out.gguf", []
    writers[first](output, meanwhile=lambda: errors.append(error_of(writers[second], output, overwrite=True)))
    assert errors
    assert all(error and error.code == "output_exists" and "nother run is writing" in error.message for error in errors)
    assert set(contents(tmp_path)) == before | {"out.gguf"}
    assert set(read_tensors(output)) == set(TENSORS)


@pytest.mark.parametrize("next_writer", ["python", "c"])
@pytest.mark.parametrize("killed", ["python", "c"])
def test_each_clears_what_the_other_left(tmp_path, writers, library, shim, killed, next_writer):
    before = set(contents(tmp_path))
    arguments = {"model": tmp_path / "base.gguf", "adapters": [[tmp_path / "ink.safetensors", 1.0]]}
    job = ["merge_write", library, arguments | {"output": tmp_path / "killed.gguf"}]
    job = fault_jobs.through_python(job) if killed == "python" else job
    fault = fault_sweep.Fault(fault_sweep.RENAMES, signal=signal.SIGKILL)
    assert fault_sweep.inject(shim, tmp_path, job, fault, 1).code == "killed"
    assert (leftovers.staging_folder(tmp_path, "killed.gguf") / "new" / "killed.gguf").exists()
    writers[next_writer](tmp_path / "out.gguf")
    assert set(contents(tmp_path)) == before | {"out.gguf"}


@pytest.mark.parametrize("writer", ["python", "c"])
def test_each_restores_a_split_that_a_released_version_was_replacing(tmp_path, writers, writer):
    names = ["é-00001-of-00002.gguf", os.fsdecode(b"\xe9-00002-of-00002.gguf")]
    for name in names:
        (tmp_path / name).write_bytes(b"the only copy of " + os.fsencode(name))
    before = contents(tmp_path)
    leftovers.cut_off_swap(tmp_path, names[0], names)
    (tmp_path / ".other.gguf.lorabake-part").write_bytes(b"half")
    writers[writer](tmp_path / "out.gguf")
    (tmp_path / "out.gguf").unlink()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("writer", ["python", "c"])
@pytest.mark.parametrize(
    ("name", "overwrite", "code"),
    [
        ("base.gguf", True, "output_exists"),
        ("link.gguf", True, "output_exists"),
        ("folder.gguf", True, "output_exists"),
        ("pipe.gguf", True, "output_exists"),
        ("earlier.gguf", False, "output_exists"),
        ("absent/out.gguf", False, "not_found"),
        ("earlier.gguf/out.gguf", False, "not_found"),
    ],
)
def test_refusals_have_the_same_code(tmp_path, writers, writer, name, overwrite, code):
    os.link(tmp_path / "base.gguf", tmp_path / "link.gguf")
    os.mkfifo(tmp_path / "pipe.gguf")
    (tmp_path / "folder.gguf").mkdir()
    (tmp_path / "earlier.gguf").write_text("earlier")
    before = contents(tmp_path)
    assert error_of(writers[writer], tmp_path / name, overwrite=overwrite).code == code
    assert contents(tmp_path) == before


@pytest.mark.parametrize("keys", [[STALE], [STALE, "b"], ["a", STALE], ["a", STALE, "b"]])
@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
def test_neither_keeps_the_hash_of_the_base(tmp_path, writers, keys, suffix):
    metadata = {key: f'"{key}": é,}}' * 5 for key in keys}
    model = tmp_path / f"hashed{suffix}"
    if suffix == ".gguf":
        write_gguf(model, TENSORS, None, metadata)
    else:
        write_spaced_safetensors(model, metadata)
    outputs = [tmp_path / f"{name}{suffix}" for name in writers]
    for write, output in zip(writers.values(), outputs, strict=True):
        write(output, model)
        written = read_metadata(output)
        assert {key: written[key] for key in keys if key in written} == {k: metadata[k] for k in keys if k != STALE}
    pythons, cs = map(read_tensors, outputs)
    assert {name: each.data for name, each in cs.items()} == {name: each.data for name, each in pythons.items()}
    assert not np.array_equal(cs["layer.weight"].values, TENSORS["layer.weight"])


def write_spaced_safetensors(path, metadata):
    """With the metadata last and in the given order, and with white space all around it."""
    stored = write_safetensors(path, TENSORS).read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    tensors = {name: entry for name, entry in json.loads(stored[8:end]).items() if name in TENSORS}
    header = json.dumps(tensors | {"__metadata__": metadata}, indent=1, separators=(" , ", " : ")).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + stored[end:])


def read_metadata(path):
    if path.suffix == ".gguf":
        return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}
