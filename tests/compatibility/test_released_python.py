"""The Python API of 0.1.0. A later version may add to it, and may not remove, rename or reorder any of it."""

import dataclasses
import inspect
from operator import attrgetter

import numpy as np
import pytest

import lorabake
from support.command import SAMPLE_ADAPTER, SAMPLE_MODEL
from support.files import lora_pair, normal, write_safetensors

NAMES = (
    "Adapter Blocks LorabakeError Progress Report Switcher Verification __version__ apply_in_place apply_lora verify"
)

# The parameters of each lambda are those of the release.
SIGNATURES = {
    "apply_lora": lambda model, adapter, output=None, *, strength=1.0, type=None, merged_type=None,
        tensor_type_rules=None, imatrix=None, rounding="auto", backend="auto", threads=None, name_map=None,
        tokenizer_from=None, skip_unmatched=False, dry_run=False, overwrite=False, progress=None: None,
    "verify": lambda model, adapter, merged, *, strength=1.0, threads=None, name_map=None, skip_unmatched=False,
        progress=None: None,
    "apply_in_place": lambda weights, adapter, *, strength=1.0, metadata=None, config=None, imatrix=None,
        rounding="auto", backend="auto", threads=None, name_map=None, skip_unmatched=False, dry_run=False,
        progress=None: None,
    "Switcher": lambda weights, *, base=None, metadata=None, config=None, imatrix=None, rounding="auto",
        backend="auto", threads=None, name_map=None, skip_unmatched=False: None,
    "Switcher.set": lambda self, adapters, *, strength=1.0, progress=None: None,
    "Switcher.close": lambda self: None,
    "Adapter": lambda source, strength=1.0, *, rules=(), role=None: None,
    "Blocks": lambda data, type, shape: None,
    "LorabakeError": lambda code, message: None,
    "Progress": lambda stage, tensor, done, total: None,
    "Report": lambda output, model_name, family, rounding, backend, dry_run, bytes_in, bytes_out, adapters, tensors,
        unmatched, warnings, seconds: None,
    "Report.to_dict": lambda self: None,
    "Verification": lambda ok, problems, adapters, tensors, intact, converted, altered, missing, unmatched, warnings,
        seconds: None,
    "Verification.to_dict": lambda self: None,
}  # fmt: skip

# The fields of the records in the lists of a Report and of a Verification.
RECORDS = {
    "adapters": "name path strength scale_source algorithms declared_base tensors kept verdict",
    "tensors": "file name type_in type_out kept noise",
    "unmatched": "adapter key reason",
}
ROLES = ("model", "diffusion_model", "high_noise_diffusion_model", "clip_l", "clip_g", "t5xxl", "mmproj")


@pytest.fixture
def weights():
    return {"layer.weight": normal(0, 48, 64)}


@pytest.fixture
def adapter(tmp_path):
    tensors = lora_pair("layer", 48, 64)[0] | {"layer.alpha": np.float32(6)}
    return write_safetensors(tmp_path / "adapter.safetensors", tensors)


@pytest.mark.parametrize("name", NAMES.split())
def test_a_name_is_exported(name):
    assert name in lorabake.__all__
    assert getattr(lorabake, name)


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_call_of_the_release_means_the_same(name):
    released, current = (
        [(parameter.name, parameter.kind, parameter.default) for parameter in inspect.signature(f).parameters.values()]
        for f in (SIGNATURES[name], attrgetter(name)(lorabake))
    )
    assert [parameter for parameter in current if parameter in released] == released
    positional = [parameter for parameter in released if parameter[1] is not inspect.Parameter.KEYWORD_ONLY]
    assert current[: len(positional)] == positional
    required = [parameter for parameter in current if parameter[2] is inspect.Parameter.empty]
    assert [parameter for parameter in required if parameter not in released] == []


@pytest.mark.parametrize("name", ["Adapter", "Blocks", "Progress", "Report", "Verification"])
def test_each_argument_of_a_record_is_a_field(name):
    fields = {field.name for field in dataclasses.fields(getattr(lorabake, name))}
    assert fields >= set(inspect.signature(SIGNATURES[name]).parameters)


def test_results_have_their_fields_as_attributes_and_as_plain_data(tmp_path, weights):
    model = write_safetensors(tmp_path / "model.safetensors", weights)
    pairs = lora_pair("layer", 48, 64)[0] | lora_pair("elsewhere", 48, 64)[0]
    adapter = write_safetensors(tmp_path / "adapter.safetensors", pairs)
    merged = lorabake.apply_lora(model, adapter, tmp_path / "out.safetensors", skip_unmatched=True)
    results = [
        ("Report", merged),
        ("Report", lorabake.apply_in_place(weights, adapter, skip_unmatched=True)),
        ("Verification", lorabake.verify(model, adapter, merged.output, skip_unmatched=True)),
    ]
    for name, result in results:
        assert isinstance(result, getattr(lorabake, name))
        data = result.to_dict()
        assert data.keys() >= set(inspect.signature(SIGNATURES[name]).parameters)
        for field, names in RECORDS.items():
            for inner in names.split():
                assert data[field][0][inner] == getattr(getattr(result, field)[0], inner)


def test_a_switcher_has_its_members(weights, adapter):
    base = weights["layer.weight"].copy()
    with lorabake.Switcher(weights) as switcher:
        assert isinstance(switcher.set(adapter, strength=0.5), lorabake.Report)
        assert switcher.adapters == (lorabake.Adapter(adapter, 0.5),)
        assert not np.array_equal(weights["layer.weight"], base)
    assert np.array_equal(weights["layer.weight"], base)


def test_an_error_has_its_code_and_message(tmp_path):
    with pytest.raises(lorabake.LorabakeError) as caught:
        lorabake.apply_lora(tmp_path / "absent.gguf", SAMPLE_ADAPTER)
    assert caught.value.code == "not_found"
    assert "absent.gguf" in caught.value.message == str(caught.value)


@pytest.mark.parametrize("role", ROLES)
def test_a_role_is_known(role, tmp_path):
    """An unknown one is an invalid argument."""
    with pytest.raises(lorabake.LorabakeError) as caught:
        lorabake.apply_lora({role: tmp_path / "absent.gguf"}, lorabake.Adapter(SAMPLE_ADAPTER, role=role))
    assert caught.value.code == "not_found"


def test_the_stages_keep_their_names(tmp_path, weights, adapter):
    folder = tmp_path / "model"
    folder.mkdir()
    write_safetensors(folder / "model.safetensors", weights)
    (folder / "config.json").write_text("{}")
    (folder / "notes.txt").write_text("copied")
    events = []
    lorabake.apply_lora(folder, adapter, tmp_path / "out", progress=events.append)
    lorabake.verify(folder, adapter, tmp_path / "out", progress=events.append)
    lorabake.apply_in_place(weights, adapter, progress=events.append)
    assert all(isinstance(event, lorabake.Progress) for event in events)
    assert {event.stage for event in events} >= {"checking", "merging", "copying", "verifying"}


@pytest.mark.parametrize(
    ("verdict", "strength", "options"),
    [
        ("present", 1, {"strength": 1}),
        ("lost", 1, {"strength": 0}),
        ("doubled", 1, {"strength": 2}),
        ("inconclusive", 1e-4, {"strength": 1e-4, "type": "q5_0", "rounding": "stochastic"}),
    ],
)
def test_the_verdicts_keep_their_names(verdict, strength, options, tmp_path):
    merged = lorabake.apply_lora(SAMPLE_MODEL, SAMPLE_ADAPTER, tmp_path / "out.gguf", **options).output
    assert lorabake.verify(SAMPLE_MODEL, SAMPLE_ADAPTER, merged, strength=strength).adapters[0].verdict == verdict
