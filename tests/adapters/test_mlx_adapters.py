"""MLX-LM's adapters, against the formulas of its `fuse`."""

import json

import numpy as np
import pytest

from lorabake import apply_lora
from support.adapter_cases import decoder
from support.files import normal, write_gguf, write_safetensors

Q, K = (f"model.layers.0.self_attn.{name}" for name in ("q_proj", "k_proj"))
EMBEDDING = "model.embed_tokens"


def pair(module, first, second):
    a, b = normal(1, first, 4), normal(2, 4, second)
    return {f"{module}.lora_a": a, f"{module}.lora_b": b}, a.astype(np.float64) @ b


@pytest.fixture
def mlx(tmp_path):
    def write(tensors, **config):
        (folder := tmp_path / "adapters").mkdir(exist_ok=True)
        write_safetensors(folder / "adapters.safetensors", tensors)
        defaults = {"fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 10.0}, "iters": 600}
        (folder / "adapter_config.json").write_text(json.dumps({k: v for k, v in (defaults | config).items() if v}))
        return folder

    return write


def test_scale_is_the_whole_factor(tmp_path, mlx):
    base, (square, square_product), (oblong, product) = decoder(tmp_path), pair(Q, 16, 16), pair(K, 16, 8)
    folder = mlx(square | oblong)
    base.check(folder, {f"{Q}.weight": 10 * square_product.T, f"{K}.weight": 10 * product.T})
    base.check(write_safetensors(folder / "0000100_adapters.safetensors", oblong), {f"{K}.weight": 10 * product.T})
    base.check(mlx(oblong, lora_parameters={"rank": 4, "alpha": 16}), {f"{K}.weight": 20 * product.T})


def test_a_tied_embedding_stays_tied(tmp_path, mlx):
    tensors, product = pair(EMBEDDING, 24, 16)
    decoder(tmp_path, is_tied=True).check(mlx(tensors), {f"{EMBEDDING}.weight": 10 * product})


@pytest.mark.parametrize("has_head", [False, True])
def test_a_gguf_whose_head_may_be_a_copy_is_a_warning(tmp_path, mlx, has_head):
    tables = dict.fromkeys(["token_embd.weight", "output.weight"][: 1 + has_head], normal(0, 24, 16))
    model = write_gguf(tmp_path / "base.gguf", tables)
    report = apply_lora(model, mlx(pair(EMBEDDING, 24, 16)[0]), tmp_path / "out.gguf")
    assert any("embedding alone" in warning for warning in report.warnings) == has_head


@pytest.mark.parametrize(("module", "sizes"), [(K, (16, 8)), (EMBEDDING, (24, 16))])
def test_dora_normalises_rows(tmp_path, mlx, module, sizes):
    base, (tensors, product) = decoder(tmp_path), pair(module, *sizes)
    direction = base.weights[f"{module}.weight"] + 10 * (product if module == EMBEDDING else product.T)
    magnitude = 1 + normal(3, len(direction))
    base.refuses(mlx(tensors, fine_tune_type="dora"), "incomplete_adapter", "magnitude")
    expected = direction * (magnitude / np.linalg.norm(direction, axis=1))[:, None]
    base.check(mlx(tensors | {f"{module}.m": magnitude}, fine_tune_type="dora"), {}, {f"{module}.weight": expected})


@pytest.mark.parametrize(
    ("model_type", "block", "names"),
    [("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")), ("mixtral", "block_sparse_moe", ("w1", "w3", "w2"))],
)
def test_stacked_experts(tmp_path, mlx, model_type, block, names):
    block = f"model.layers.0.{block}"
    shapes = dict(zip(names, [(6, 16), (6, 16), (16, 6)], strict=True))
    more = {f"{block}.experts.{e}.{name}.weight": shape for e in range(3) for name, shape in shapes.items()}
    a, b = normal(1, 3, 4, 16), normal(2, 3, 6, 4)
    adapter = mlx({f"{block}.switch_mlp.up_proj.lora_a": a, f"{block}.switch_mlp.up_proj.lora_b": b})
    changes = {f"{block}.experts.{e}.{names[1]}.weight": 10 * b[e].astype(np.float64) @ a[e] for e in range(3)}
    decoder(tmp_path, model_type=model_type, more=more).check(adapter, changes)


def test_full_fine_tuning_replaces(tmp_path, mlx):
    tensors = {f"{K}.weight": normal(1, 8, 16), "model.norm.weight": normal(2, 16)}
    decoder(tmp_path).check(mlx(tensors, fine_tune_type="full"), {}, tensors)


def test_refusals(tmp_path, mlx):
    base, (tensors, _) = decoder(tmp_path), pair(K, 16, 8)
    base.refuses(mlx(tensors, lora_parameters={"rank": 8}), "invalid_config", '"rank" must be 4')
    base.refuses(mlx(tensors, fine_tune_type="qat"), "invalid_config", "fine_tune_type")
    early = mlx(tensors, fine_tune_type=None, lora_parameters={"rank": 4, "alpha": 16, "scale": 10})
    base.refuses(early, "unsupported", "both scale and alpha")
    base.refuses(write_safetensors(tmp_path / "alone.safetensors", tensors), "invalid_config", "MLX's keys")
