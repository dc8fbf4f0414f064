"""Name maps, on a model that only they describe and on one that the tables know too."""

from fuzz import outcomes
from fuzz.containers import filled, gguf_bytes, pair, safetensors_bytes
from fuzz.documents import edited, encoded

_TENSORS = {
    "token_embd.weight": filled(6, 8),
    "blk.0.attn_q.weight": filled(8, 8),
    "blk.0.attn_q.bias": filled(8),
    "blk.0.attn_qkv.weight": filled(16, 8),
    "blk.0.attn_output.weight": filled(8, 8),
    "blk.0.ffn_gate.weight": filled(4, 8),
    "blk.0.ffn_up.weight": filled(4, 8),
    "blk.0.ffn_up_exps.weight": filled(2, 4, 8),
    "blk.0.empty.weight": filled(0, 8),
    "blk.0.scalar.weight": filled(),
}
_MODELS = (
    gguf_bytes(_TENSORS, {"general.architecture": "unheard"}),
    gguf_bytes(_TENSORS, {"general.architecture": "llama", "llama.attention.head_count": 2}),
    safetensors_bytes(_TENSORS),
)
_ADAPTER = safetensors_bytes(pair("net.0.first", 8, 8) | pair("net.0.key", 4, 8) | pair("net.0.both", 8, 8))
_NAME_MAP = {
    "version": 1,
    "substring": {"attn_q.": "first.", "scalar": None},
    "prefix": {"blk.": "net."},
    "suffix": {"attn_output.weight": "o_proj.weight"},
    "packed": {"attn_qkv": {"parts": ["query", "key", "value"], "sizes": [8, 4, 4]}, "both": ["ffn_gate", "ffn_up"]},
    "rope_heads": {"attn_q": 2},
}
_WORDS = (
    *_NAME_MAP,
    *("parts", "sizes", "blk.", "net.", "0", ".", "weight", ".weight", ".bias", "", "first", "both", "query", "key"),
    *("value", "q_proj", "k_proj", "v_proj", "qkv_proj", "output", "model."),
    *dict.fromkeys(name.split(".")[-2] for name in _TENSORS),
)


def attempt(choices, folder):
    model, adapter, path = folder / "model", folder / "adapter.safetensors", folder / "names.json"
    model.write_bytes(choices.pick(_MODELS))
    adapter.write_bytes(_ADAPTER)
    route, document = choices.below(8), _NAME_MAP
    for _ in range(choices.below(5)):
        document = edited(choices, document, _WORDS)
    path.write_bytes(encoded(choices, document))
    if route == 7:
        return outcomes.command("layout", "-m", model, "--name-map", path, "-o", folder / "layout.json")
    name_map = document if route == 6 else path
    return outcomes.merge(
        model, adapter, folder / "out", name_map=name_map, dry_run=route < 5, skip_unmatched=route > 2
    )
