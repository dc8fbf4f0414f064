"""Adapters switched in live PyTorch models, against PEFT's unmerged forward pass; and PyTorch's kinds of tensor."""

import copy
import runpy
from pathlib import Path

import diffusers
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from lorabake import Adapter, Blocks, LorabakeError, Switcher, apply_in_place, apply_lora, apply_to_copy
from support.files import normal, quantize
from support.resident import pairs
from support.tiny_transformers import DECODER, adapt, build

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "live_pytorch.py"))
TOKENS = torch.tensor([[5, 9, 33, 7, 61, 4]])
SHAPE = (48, 32)
TABLES = ("embed_tokens", "lm_head", "wte", "wpe", "shared", "relative_attention_bias")

MODELS = {
    "llama": ("LlamaForCausalLM", DECODER, ()),
    "tied llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}, TABLES),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 72, "n_embd": 32, "n_layer": 2, "n_head": 4}, TABLES),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": 72, "d_model": 32, "d_kv": 12, "d_ff": 56}, TABLES),
    "experts": ("Qwen3MoeForCausalLM", DECODER | {"num_experts": 4, "num_experts_per_tok": 2}, ()),
}


def logits(model):
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=TOKENS, **inputs).logits


def trained(model, folder, skip=(), **fields):
    """PEFT's own model, with its adapter saved in `folder`."""
    adapted = adapt(copy.deepcopy(model), skip, **fields)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def raw(tensors):
    return {name: tensor.detach().flatten().view(torch.uint8).numpy().tobytes() for name, tensor in tensors.items()}


@pytest.mark.parametrize("kind", MODELS)
def test_the_example_follows_peft_and_ends_at_the_base(tmp_path, kind):
    class_name, fields, skip = MODELS[kind]
    model = build(class_name, **fields)
    base, plain = raw(model.state_dict()), logits(model)
    forms = {"everything": {}, "dora": {"pairs_only": True, "use_dora": True}}
    expected = [logits(trained(model, tmp_path / name, skip, **form)) for name, form in forms.items()]
    assert all((one - plain).abs().max() > 1e-2 for one in expected)

    steps = EXAMPLE["with_each"](model, [Adapter(tmp_path / name) for name in forms])
    for _, wanted in zip(steps, [plain, *expected, plain], strict=True):
        torch.testing.assert_close(logits(model), wanted, rtol=0, atol=1e-5)
    assert raw(model.state_dict()) == base


def test_the_example_runs_as_a_program(tmp_path, capsys):
    model = build("LlamaForCausalLM", **DECODER)
    model.save_pretrained(tmp_path / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(72)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.save_pretrained(tmp_path / "model")
    tokens = trained(model, tmp_path / "tuned").generate(input_ids=TOKENS[:, :1], max_new_tokens=24, do_sample=False)

    EXAMPLE["main"]([str(tmp_path / "model"), str(tmp_path / "tuned"), f"{tmp_path}/tuned:0", "--prompt", "w5"])
    base, tuned, silent, again = (line.split(": ")[1] for line in capsys.readouterr().out.splitlines())
    assert base == silent == again != tuned == repr(tokenizer.decode(tokens[0]))


@pytest.mark.parametrize("listing", ["state_dict", "named_parameters"])
def test_a_tied_head_takes_only_a_change_to_both_sides(tmp_path, listing):
    model = build("LlamaForCausalLM", **DECODER | {"tie_word_embeddings": True})
    both = logits(trained(model, tmp_path / "both", ("norm",), ensure_weight_tying=True))
    head = logits(trained(model, tmp_path / "head", pairs_only=True))
    with Switcher(dict(getattr(model, listing)()), config=model.config) as switcher:
        switcher.set(tmp_path / "both")
        torch.testing.assert_close(logits(model), both, rtol=0, atol=1e-5)
        with pytest.raises(LorabakeError, match="ties the two together"):
            switcher.set(tmp_path / "head")

    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.config.tie_word_embeddings = False
    apply_in_place(dict(getattr(model, listing)()), tmp_path / "head", config=model.config)
    torch.testing.assert_close(logits(model), head, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_tensors_get_the_bytes_of_the_file_route(tmp_path, dtype):
    buffer = torch.from_numpy(normal(1, 50, 32)).to(dtype)
    margins = raw({"first": buffer[0], "last": buffer[-1]})
    weights = {"layer.weight": torch.nn.Parameter(buffer[1:-1])}
    save_file({"layer.weight": buffer[1:-1].clone()}, tmp_path / "base.safetensors")
    adapter, _ = pairs(tmp_path / "adapter.safetensors", {"layer": SHAPE})
    apply_in_place(weights, adapter)
    output = apply_lora(tmp_path / "base.safetensors", adapter, tmp_path / "merged.safetensors").output
    assert raw(weights) == raw(load_file(output)) != raw(load_file(tmp_path / "base.safetensors"))
    assert raw({"first": buffer[0], "last": buffer[-1]}) == margins


def test_blocks_may_lie_in_a_tensor(tmp_path):
    array = quantize(normal(1, *SHAPE), "Q8_0").copy()
    tensor, (adapter, _) = torch.from_numpy(array.copy()), pairs(tmp_path / "adapter.safetensors", {"layer": SHAPE})
    for data in (array, tensor):
        apply_in_place({"layer.weight": Blocks(data, "Q8_0", SHAPE)}, adapter)
    assert tensor.numpy().tobytes() == array.tobytes() != quantize(normal(1, *SHAPE), "Q8_0").tobytes()


class Wrapper(torch.Tensor):
    """How quantizers and sharding present their tensors: a float type and a shape, with the values elsewhere."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, SHAPE)

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def freed():
    tensor = torch.ones(49, 32)[1:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.empty(SHAPE, device="meta"), "is on the device meta"),
        (lambda: torch.ones(32, 48).T, "is not contiguous"),
        (lambda: torch.ones(1, 32).expand(SHAPE), "is not contiguous"),
        (lambda: torch.ones(SHAPE).to_sparse(), "no plain values"),
        (Wrapper, "no plain values"),
        (freed, "no plain values"),
        (lambda: torch.ones(SHAPE, dtype=torch.complex64), "has the type complex64"),
    ],
)
def test_an_unusable_tensor_matters_only_where_an_adapter_touches_it(tmp_path, make, words):
    weights = {"first.weight": torch.zeros(SHAPE), "last.weight": make(), "first._extra_state": {"any": "thing"}}
    with pytest.raises(LorabakeError, match=f"last.weight, which .*{words}"):
        apply_in_place(weights, pairs(tmp_path / "both.safetensors", {"first": SHAPE, "last": SHAPE})[0])
    assert not weights["first.weight"].any()
    adapter, changes = pairs(tmp_path / "first.safetensors", {"first": SHAPE})
    apply_in_place(weights, adapter)
    torch.testing.assert_close(weights["first.weight"], torch.from_numpy(changes["first"]).float(), rtol=0, atol=1e-7)


def test_a_model_that_was_converted_under_the_handle_is_noticed(tmp_path):
    model = build("LlamaForCausalLM", **DECODER)
    trained(model, tmp_path / "tuned")
    switcher = Switcher(model.state_dict(keep_vars=True), config=model.config)
    model.bfloat16()
    with pytest.raises(LorabakeError, match="no longer the array"):
        switcher.set(tmp_path / "tuned")


def test_a_live_diffusers_model_equals_its_own_adapter(tmp_path):
    torch.manual_seed(0)
    sizes = {"in_channels": 8, "joint_attention_dim": 24, "pooled_projection_dim": 12, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2, **sizes
    ).eval()
    shapes = {"hidden_states": (1, 6, 8), "encoder_hidden_states": (1, 5, 24), "pooled_projections": (1, 12)}
    shapes |= {"img_ids": (6, 3), "txt_ids": (5, 3), "timestep": (1,)}
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()}
    adapted = copy.deepcopy(model)
    adapted.add_adapter(peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False))
    diffusers.FluxPipeline.save_lora_weights(
        tmp_path,
        peft.get_peft_model_state_dict(adapted),
        transformer_lora_adapter_metadata=adapted.peft_config["default"].to_dict(),
    )
    plain = model(**inputs).sample
    weights = {"diffusion_model": model.state_dict(keep_vars=True)}
    with Switcher(weights, config={"diffusion_model": model.config}) as switcher:
        switcher.set(tmp_path / "pytorch_lora_weights.safetensors")
        assert (model(**inputs).sample - plain).abs().max() > 0.1
        torch.testing.assert_close(model(**inputs).sample, adapted(**inputs).sample, rtol=0, atol=1e-4)
    assert torch.equal(model(**inputs).sample, plain)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_tensor_over_a_read_only_mapping_is_refused_and_can_be_copied(tmp_path):
    base = normal(1, *SHAPE)
    base.tofile(tmp_path / "weights")
    weights = {"layer.weight": torch.from_numpy(np.memmap(tmp_path / "weights", np.float32, "r", shape=SHAPE))}
    down, up = (torch.nn.Parameter(torch.tensor(normal(2, *shape))) for shape in ((SHAPE[1], 4), (SHAPE[0], 4)))
    adapter = {"layer.lora_down.weight": down.T, "layer.lora_up.weight": up, "layer.alpha": torch.tensor(6)}
    with pytest.raises(LorabakeError, match="read-only"):
        apply_in_place(weights, adapter)
    merged, _ = apply_to_copy(weights, adapter)
    torch.testing.assert_close(merged["layer.weight"], torch.tensor(base) + 1.5 * up @ down.T)
