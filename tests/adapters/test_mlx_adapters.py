"""MLX-LM's adapters, against the formulas of its `fuse`."""

import json

import numpy as np
import pytest

from lorabake import apply_lora
from support.adapter_cases import Base, decoder
from support.files import lora_pair, normal, read_tensors, write_gguf, write_safetensors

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
    base.refuses(
        mlx(tensors, lora_parameters={"rank": 8}),
        "invalid_config",
        "rank 8, but its factors have rank 4.*saved with them",
    )
    base.refuses(mlx(tensors, fine_tune_type="qat"), "invalid_config", "fine_tune_type")
    early = mlx(tensors, fine_tune_type=None, lora_parameters={"rank": 4, "alpha": 16, "scale": 10})
    base.refuses(early, "unsupported", "both scale and alpha")
    base.refuses(write_safetensors(tmp_path / "alone.safetensors", tensors), "invalid_config", "MLX's keys")


def test_an_early_config_merges_once_its_scale_is_the_whole_factor(tmp_path, mlx):
    tensors, product = pair(K, 16, 8)
    mended = mlx(tensors, fine_tune_type=None, lora_parameters={"rank": 4, "scale": 10 * 16 / 4})
    decoder(tmp_path).check(mended, {f"{K}.weight": 40 * product.T})


def test_a_magnitude_needs_dora(tmp_path, mlx):
    adapter = mlx(pair(K, 16, 8)[0] | {f"{K}.m": normal(3, 8)})
    decoder(tmp_path).refuses(adapter, "invalid_config", "is not for DoRA")


def test_pefts_keys_do_not_escape_the_scale(tmp_path, mlx):
    decoder(tmp_path).refuses(mlx(lora_pair(K, 8, 16)[0]), "invalid_config", "is MLX's, which has no tensor like")


def test_a_scale_of_zero_is_named(tmp_path, mlx):
    base = decoder(tmp_path)
    base.check(mlx(pair(K, 16, 8)[0], lora_parameters={"rank": 4, "scale": 0}))
    (warning,) = base.report.warnings
    assert "the scale in adapter_config.json (MLX) is 0" in warning


class TestUnslothOnAMac:
    FIELDS = (("peft_type", "LORA"), ("learning_rate", 2e-4), ("use_cce", True), ("rank", 4), ("scale", 0.5))

    def test_the_keys_outrank_peft_type(self, tmp_path, mlx):
        base, (tensors, product) = decoder(tmp_path), pair(K, 16, 8)
        adapter = mlx(tensors, lora_parameters={"rank": 4, "scale": 0.5}, iters=None, **dict(self.FIELDS))
        base.check(adapter, {f"{K}.weight": 0.5 * product.T})
        assert base.report.adapters[0].trainer == "Unsloth on a Mac"

    def test_each_module_may_have_its_own_rank_and_scale(self, tmp_path, mlx):
        base, (tensors, product) = decoder(tmp_path), pair(K, 16, 8)
        a, b = normal(3, 16, 2), normal(4, 2, 16)
        own = {"unsloth_mlx_lora_module_ranks": {K: 4, Q: 2}, "unsloth_mlx_lora_module_scales": {K: 10, Q: 3}}
        adapter = mlx(tensors | {f"{Q}.lora_a": a, f"{Q}.lora_b": b}, **own, **dict(self.FIELDS))
        base.check(adapter, {f"{K}.weight": 10 * product.T, f"{Q}.weight": 3 * (a.astype(np.float64) @ b).T})

    def test_a_table_saved_inside_its_wrapper(self, tmp_path, mlx):
        (tensors, product), table = pair(EMBEDDING, 24, 16), normal(5, 24, 16)
        adapter = mlx(tensors | {f"{EMBEDDING}.embedding.weight": table}, **dict(self.FIELDS))
        decoder(tmp_path).check(adapter, {f"{EMBEDDING}.weight": 10 * product}, {f"{EMBEDDING}.weight": table})


@pytest.mark.parametrize("scale", [6, 6 / 4])
def test_mlx_vlm_has_two_scales_for_the_same_file(tmp_path, mlx, scale):
    base, (tensors, product) = decoder(tmp_path), pair(K, 16, 8)
    tensors = dict(zip((f"{K}.A", f"{K}.B"), tensors.values(), strict=True))
    config = {"fine_tune_type": None, "iters": None, "rank": 4, "alpha": 6, "dropout": 0.1}
    base.refuses(mlx(tensors, lora_parameters=None, **config), "unsupported", 'alpha / rank.*"lora_parameters"')
    base.check(mlx(tensors, lora_parameters={"scale": scale}, **config), {f"{K}.weight": scale * product.T})
    assert base.report.adapters[0].trainer == "mlx-vlm"


class TestWeightsThatMlxChangesOnLoading:
    NORM, GATED_NORM, KERNEL = (
        f"model.layers.0.{name}.weight" for name in ("input_layernorm", "linear_attn.norm", "linear_attn.conv1d")
    )
    TRAINED = 1 + normal(1, 16)

    @pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe_text", "qwen3_next"])
    def test_a_folder_gets_the_norm_without_its_one(self, tmp_path, mlx, model_type):
        more = {self.NORM: (16,), self.GATED_NORM: (8,), self.KERNEL: (12, 1, 4)}
        gated, kernel = normal(2, 8), normal(3, 12, 1, 4)
        tensors = {self.NORM: self.TRAINED, self.GATED_NORM: gated, self.KERNEL: np.moveaxis(kernel, 2, 1)}
        expected = {self.NORM: self.TRAINED.astype(np.float64) - 1, self.GATED_NORM: gated, self.KERNEL: kernel}
        decoder(tmp_path, model_type=model_type, more=more).check(mlx(tensors, fine_tune_type="full"), {}, expected)

    def test_a_gguf_has_the_one_already(self, tmp_path, mlx):
        tensors = {"token_embd.weight": normal(0, 24, 16), "blk.0.attn_norm.weight": 1 + normal(2, 16)}
        model = write_gguf(tmp_path / "base.gguf", tensors, "qwen35")
        apply_lora(
            model, mlx({f"language_model.{self.NORM}": self.TRAINED}, fine_tune_type="full"), tmp_path / "o.gguf"
        )
        np.testing.assert_array_equal(read_tensors(tmp_path / "o.gguf")["blk.0.attn_norm.weight"].values, self.TRAINED)

    def test_so_has_a_folder_that_mlx_converted(self, tmp_path, mlx):
        base = decoder(tmp_path, model_type="qwen3_5", more={self.NORM: (16,), self.KERNEL: (12, 4, 1)})
        tensors = {self.NORM: self.TRAINED, self.KERNEL: normal(3, 12, 4, 1)}
        base.check(mlx(tensors, fine_tune_type="full"), {}, tensors)

    def test_a_file_without_its_config_may_be_such_a_model(self, tmp_path, mlx):
        base = Base(tmp_path, {self.NORM: (16,), self.KERNEL: (12, 1, 4)})
        base.refuses(mlx({self.NORM: self.TRAINED}, fine_tune_type="full"), "unsupported", "Merge into its folder")

    def test_a_convolution_has_its_channels_last(self, tmp_path, mlx):
        name, kernel = "tower.patches.weight", normal(1, 5, 3, 2, 3)
        adapter = mlx({name: kernel.transpose(0, 2, 3, 1)}, fine_tune_type="full")
        decoder(tmp_path, more={name: kernel.shape}).check(adapter, {}, {name: kernel})

    def test_constants_folded_into_the_matrices(self, tmp_path, mlx):
        base, (tensors, product) = decoder(tmp_path, model_type="falcon_h1"), pair(K, 16, 8)
        base.refuses(mlx(tensors), "unsupported", "as MLX converted it")
        write_safetensors(base.file, {name: w.astype("f") for name, w in base.weights.items()}, {"format": "mlx"})
        base.check(mlx(tensors), {f"{K}.weight": 10 * product.T})
