"""Runs the manual's examples as they are written, each in a fresh folder with small files of the names that it uses."""

import json
import re
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import lorabake
from lorabake import _core
from lorabake._cli.parser import build_parser, split_command
from lorabake._merge.layouts import build_layout
from lorabake._models.view import ModelView
from support import diffusion_models as models
from support.command import EXAMPLES, SAMPLE_ADAPTER, SAMPLE_MODEL, succeed
from support.diffusion_adapters import kohya_pair
from support.files import normal, read_tensors, write_gguf, write_safetensors
from support.manual import PAGES, blocks, commands

RUN_PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("command", "python", "in-memory", "rounding")),
    *(f"docs/{name}-models.md" for name in ("language", "diffusion")),
]
# CI itself runs these.
INSTALLING_AND_TESTING = {"git", "cd", "pip", "uv", "pytest"}


def own_commands(block):
    return [words[1:] for words in commands(block) if words[0] == "lorabake"]


def runs_here(block):
    """What needs Ollama does not: tests/oracles runs the README's command on a server of its own."""
    return own_commands(block) and "ollama:" not in block.text


def examples(pages, is_wanted):
    found = ((page, index, block) for page in pages for index, block in enumerate(blocks(page), 1))
    return [pytest.param(block, id=f"{page}-{index}") for page, index, block in found if is_wanted(block)]


def write_language_files(folder):
    for name in ("base.gguf", "base-Q4_K_M.gguf", "gemma-3-4b-Q4_K_M.gguf"):
        shutil.copy(SAMPLE_MODEL, folder / name)
    for name in ("my-adapter", "my-peft-adapter", "my-peft-folder", "persona", "terse", "translator"):
        shutil.copytree(SAMPLE_ADAPTER, folder / name)
    for name in ("style", "speed"):
        succeed("convert", "--lora", SAMPLE_ADAPTER, "-o", folder / f"{name}.safetensors")
    tower = {"v.blk.0.attn_q.weight": normal(0, 8, 8)}
    write_gguf(folder / "mmproj-F16.gguf", tower, "clip", {"clip.projector_type": "gemma3"})
    sums = {"blk.0.attn_q.weight.in_sum2": normal(0, 1, 256) ** 2, "blk.0.attn_q.weight.counts": np.ones((1, 1), "f")}
    write_gguf(folder / "imatrix.gguf", sums, None, {"general.type": "imatrix"})


def write_diffusion_files(folder):
    square = (models.WIDTH, models.WIDTH)
    for name in ("flux.gguf", "flux-Q4_K_S.gguf", "flux1-dev-Q4_K_S.gguf"):
        write_gguf(folder / name, models.random_weights(models.flux1()), "flux")
    write_safetensors(folder / "clip_l.safetensors", models.random_weights(models.clip()))
    write_gguf(folder / "t5.gguf", models.random_weights(models.t5_encoder()), None)
    encoder = kohya_pair("lora_te1_text_model_encoder_layers_0_self_attn_q_proj", square)[0]
    for_flux = kohya_pair("lora_unet_double_blocks_0_img_attn_proj", square)[0] | encoder
    (folder / "loras").mkdir()
    for name in ("ink", "loras/ink", "loras/turbo"):
        write_safetensors(folder / f"{name}.safetensors", for_flux)

    unet = {f"input_blocks.{block}.1.proj_in.weight": square for block in (2, 4)}
    sdxl = models.under("model.diffusion_model.", unet)
    sdxl |= models.under("conditioner.embedders.0.transformer.", models.clip())
    write_safetensors(folder / "sdxl.safetensors", models.random_weights(sdxl))
    for name in ("pastel", "lcm"):
        for_sdxl = kohya_pair("lora_unet_input_blocks_4_1_proj_in", square)[0] | encoder
        write_safetensors(folder / f"{name}.safetensors", for_sdxl)


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(EXAMPLES / "sample", folder / "examples" / "sample")
    write_language_files(folder)
    write_diffusion_files(folder)
    return folder


@pytest.fixture
def folder(users_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "here"))
    yield tmp_path / "here"
    monkeypatch.undo()
    shutil.rmtree(tmp_path / "here", ignore_errors=True)


def without_measurements(text):
    return re.sub(r"[\d.]+(%| s$)", "#", text.strip(), flags=re.MULTILINE)


@pytest.mark.parametrize("block", examples(RUN_PAGES, runs_here))
def test_commands_succeed_and_print_what_is_shown(block, folder):
    printed = ""
    for arguments in own_commands(block):
        if arguments[0] == "verify" and not (folder / arguments[arguments.index("--merged") + 1]).exists():
            succeed(*("-o" if word == "--merged" else word for word in arguments[1:]))
        printed += succeed(*arguments).out
    assert printed
    if block.language == "console":
        shown = re.sub(r"^\$ .*\n", "", block.text, flags=re.MULTILINE)
        assert without_measurements(printed) == without_measurements(shown)


def module_with(weights, config=None):
    """As much of a PyTorch module as the examples use. tests/oracles/test_live_pytorch.py has real ones."""
    return SimpleNamespace(state_dict=lambda keep_vars: weights, config=config)


@pytest.mark.parametrize("block", examples(RUN_PAGES, lambda block: block.language == "python"))
def test_python_runs(block, folder):
    factors = {name: one.values for name, one in read_tensors(SAMPLE_ADAPTER / "adapter_model.safetensors").items()}
    weights = {
        name.removeprefix("base_model.model.").replace(".lora_A", ""): normal(
            0, len(factors[name.replace("lora_A", "lora_B")]), down.shape[1]
        )
        for name, down in factors.items()
        if "lora_A" in name
    }
    transformer, encoder = (module_with(models.random_weights(shapes)) for shapes in (models.flux1(), models.clip()))
    pipeline = SimpleNamespace(transformer=transformer, text_encoder=encoder)
    names = {"lorabake": lorabake, "gguf": gguf, "model": module_with(weights, {"model_type": "llama"})}
    exec(block.text, names | {"pipeline": pipeline})


def test_the_readme_merges_the_sample_and_has_no_command_that_is_passed_over():
    every = [words for block in blocks("README.md") for words in commands(block)]
    assert {words[0] for words in every} - INSTALLING_AND_TESTING == {"lorabake", "ollama"}
    assert any("examples/sample/model.gguf" in words for words in every)


@pytest.mark.parametrize("block", examples([page for page in PAGES if page not in RUN_PAGES], own_commands))
def test_the_commands_of_other_pages_are_well_formed(block):
    for arguments in own_commands(block):
        command, rest = split_command(arguments)
        if {"--help", "--version", "--list-backends"} & set(rest):
            assert succeed(*arguments).out
        else:
            assert build_parser(command).parse_args(rest)


def test_the_example_of_a_name_map_is_one():
    (example,) = (block.text for block in blocks("docs/language-models.md") if block.language == "json")
    query = _core.Tensor("blk.3.attn_q.weight", "F32", (256, 2), _core.Source.memory(bytes(2048)))
    key = _core.Tensor("blk.3.attn_k.weight", "F32", (64, 2), _core.Source.memory(bytes(512)))
    view = ModelView("model", "model", "memory", {query.name: query, key.name: key})
    layout = build_layout([view], json.loads(example))
    assert _core.ModelTargets(layout).weight("model.layers.3.self_attn.q_proj").tensors == [query.name]
