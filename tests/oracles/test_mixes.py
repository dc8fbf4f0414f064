"""Each mix gives every tensor the type that llama-quantize gives it."""

import re
import subprocess

import numpy as np
import pytest

from lorabake import apply_lora, verify
from support import llama_cpp
from support.files import lora_pair, normal, read_tensors, write_gguf
from support.merging import gguf_metadata, write_dat_matrix

ROWS = 4
ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
DENSE = (*ATTENTION, "ffn_gate", "ffn_up", "ffn_down")
EXPERTS = (*ATTENTION, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
SHARED_EXPERTS = (*EXPERTS, "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")
PACKED = ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
CONVOLUTION = ("shortconv.conv", "shortconv.in_proj", "shortconv.out_proj", "ffn_gate", "ffn_up", "ffn_down")

MODELS = {
    "dense": {},
    "grouped queries, tied": {"kv_heads": 2, "tied": True},
    "rows that fit no K-quant": {"width": 576, "inner": 1536, "tied": True},
    "rows that fit no block": {"width": 256, "inner": 200},
    "8 experts": {"parts": EXPERTS, "experts": 8},
    "shared experts": {"architecture": "qwen2moe", "parts": SHARED_EXPERTS, "experts": 6},
    "70B": {"layers": 80, "kv_heads": 1, "parts": ("attn_v", "ffn_down")},
    "falcon": {"architecture": "falcon", "parts": PACKED},
    "hybrid": {"architecture": "lfm2", "other_parts": CONVOLUTION, "kv_heads": 2, "tied": True},
}
# The mixes for which llama-quantize, in some versions, has no substitute where rows do not fit.
REFUSED = {"rows that fit no K-quant": "Q[12]_0", "rows that fit no block": r"Q\d_\d|IQ4_NL|MXFP4_MOE"}


def quantize(*arguments):
    command = [llama_cpp.program("llama-quantize"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0 or "--help" in arguments, result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def mixes():
    names = re.findall(r"^ *\d+ +or +(\w*Q\w+|MXFP4_MOE) *:", quantize("--help"), re.MULTILINE)
    assert len(names) > 30
    return names


def write_model(
    folder, architecture="llama", layers=17, width=256, inner=512, kv_heads=8, experts=0, tied=False, **kinds
):
    """A model of few rows, since llama-quantize looks at no other size than a row's, and an adapter for it."""
    parts = kinds.get("parts", DENSE)
    of_layer = [kinds.get("other_parts", parts) if layer % 3 == 0 else parts for layer in range(layers)]
    shapes = dict.fromkeys(["token_embd"] if tied else ["token_embd", "output"], (ROWS, width))
    for layer, own in enumerate(of_layer):
        for part in own:
            stack = (experts,) if part.endswith("_exps") else ()
            shapes[f"blk.{layer}.{part}"] = (*stack, ROWS, inner if "down" in part else width)
    tensors = {
        f"{name}.weight": normal(seed, *shape).astype(np.float16) for seed, (name, shape) in enumerate(shapes.items())
    }
    tensors["output_norm.weight"] = np.ones(width, np.float32)
    sizes = {"block_count": layers, "context_length": 64, "embedding_length": width, "feed_forward_length": inner}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": 1e-5, "vocab_size": ROWS}
    sizes |= {"attention.head_count": 8, "shortconv.l_cache": 3}
    sizes |= {"attention.head_count_kv": [kv_heads * (own == parts) for own in of_layer]}
    sizes |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    metadata = {f"{architecture}.{key}": value for key, value in sizes.items()}
    model = write_gguf(folder / "base.gguf", tensors, architecture, metadata)
    changed = next(name for name in shapes if re.fullmatch(r"blk\.1\.(ffn_down|attn_output)", name))
    adapter = write_gguf_adapter(folder / "style.gguf", architecture, changed, shapes[changed])
    columns = {name: np.ones(values.size // ROWS, np.float32) for name, values in tensors.items() if values.ndim > 1}
    return model, adapter, write_dat_matrix(folder / "imatrix.dat", columns)


def write_gguf_adapter(path, architecture, name, shape):
    factors = lora_pair(f"{name}.weight", *shape, rank=2, deviation=0.05, suffixes=("lora_a", "lora_b"))[0]
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 3.0}
    return write_gguf(path, factors, architecture, metadata)


@pytest.mark.parametrize("kind", MODELS)
def test_every_mix_chooses_as_llama_quantize_does(tmp_path, mixes, kind):
    model, adapter, imatrix = write_model(tmp_path, **MODELS[kind])
    for mix in (mix for mix in mixes if not re.fullmatch(REFUSED.get(kind, ""), mix)):
        # Only these choose by whether there is a matrix. Most of the narrowest cannot be written without one.
        for matrix in (None, imatrix) if mix in ("Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "IQ3_XXS") else (imatrix,):
            log = quantize("--dry-run", *(["--imatrix", matrix] if matrix else []), model, mix)
            theirs = dict(re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* -> .* MiB \((\w+)\)", log, re.MULTILINE))
            assert len(theirs) > 50
            report = apply_lora(model, adapter, tmp_path / "o.gguf", type=f"{mix}_MIX", imatrix=matrix, dry_run=True)
            ours = {tensor.name: tensor.type_out for tensor in report.tensors if tensor.type_out != tensor.type_in}
            assert ours == {name: type_name.upper() for name, type_name in theirs.items()}, (mix, matrix)


@pytest.mark.parametrize("mix", ["Q3_K_M", "Q4_K_M", "Q5_K_S"])
@pytest.mark.parametrize("kind", ["dense", "8 experts", "rows that fit no K-quant"])
def test_written_mix_has_the_types_and_label_of_llama_quantize_and_no_more_error(tmp_path, kind, mix):
    model, adapter, _ = write_model(tmp_path, **MODELS[kind])
    merged = apply_lora(model, adapter, tmp_path / "merged.gguf", merged_type="f32").output
    quantize(merged, theirs := tmp_path / "theirs.gguf", mix, 1)
    ours = apply_lora(model, adapter, tmp_path / "ours.gguf", type=mix).output
    assert gguf_metadata(ours)["general.file_type"] == gguf_metadata(theirs)["general.file_type"]
    exact, our_tensors, their_tensors = map(read_tensors, (merged, ours, theirs))
    assert {name: one.type for name, one in our_tensors.items()} == {n: one.type for n, one in their_tensors.items()}

    def error(tensors):
        return np.sqrt(sum(np.sum((tensors[name].values - one.values) ** 2) for name, one in exact.items()))

    assert error(our_tensors) <= 1.01 * error(their_tensors)
    nearest = apply_lora(model, adapter, tmp_path / "nearest.gguf", type=mix, rounding="nearest").output
    # Compilers differ in the last bit, which now and then tips a search.
    assert np.mean([one.data == their_tensors[name].data for name, one in read_tensors(nearest).items()]) > 0.9
    result = verify(model, adapter, ours)
    assert result.ok, result.problems
