"""The rules for encoders, which most embedding models are, and for T5."""

from collections.abc import Sequence

from lorabake_tables.language.layers import FOUR_NORMS, decoder
from lorabake_tables.language.schema import Table, per_layer
from lorabake_tables.names import Names


def _t5_stack(side: str, short: str, sublayers: Sequence[tuple[str, str]]) -> Table:
    layer: dict[Names, Names] = {"attn_rel_b": "layer.0.SelfAttention.relative_attention_bias"}
    for index, (gguf, module) in enumerate(sublayers):
        layer[f"{gguf}_norm"] = f"layer.{index}.layer_norm"
        layer |= {f"{gguf}_{part}": f"layer.{index}.{module}.{part}" for part in "qkvo"}
    last = f"layer.{len(sublayers)}"
    dense = f"{last}.DenseReluDense"
    layer |= {"ffn_norm": f"{last}.layer_norm", "ffn_gate": f"{dense}.wi_0", "ffn_down": f"{dense}.wo"}
    layer["ffn_up"] = (f"{dense}.wi", f"{dense}.wi_1")
    return {f"{short}.output_norm": f"{side}.final_layer_norm", **per_layer(f"{short}.blk.#", f"{side}.block.#", layer)}


_EMBEDDINGS: Table = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
_BERT_LAYER: Table = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
BERT: Table = {
    **_EMBEDDINGS,
    "cls": ("classifier.dense", "pre_classifier"),
    "cls.output": ("classifier", "classifier.out_proj"),
    **per_layer("blk.#", "encoder.layer.#", _BERT_LAYER),
}
DISTILBERT = per_layer(
    "blk.#",
    "distilbert.transformer.layer.#",
    {
        **{f"attn_{part}": f"attention.{part}_lin" for part in "qkv"},
        **{"attn_output": "attention.out_lin", "attn_output_norm": "sa_layer_norm"},
        **{"ffn_up": "ffn.lin1", "ffn_down": "ffn.lin2", "layer_output_norm": "output_layer_norm"},
    },
)
_JINA_V2_LAYER: Table = {
    **_BERT_LAYER,
    "attn_q_norm": "attention.self.layer_norm_q",
    "attn_k_norm": "attention.self.layer_norm_k",
    "attn_norm_2": "layer_norm_1",
    "ffn_up": ("mlp.gated_layers", "mlp.up_gated_layer"),
    "ffn_down": ("mlp.wo", "mlp.down_layer"),
    "layer_output_norm": ("mlp.layernorm", "layer_norm_2"),
}
JINA_V2: Table = {**_EMBEDDINGS, "cls": "classifier", **per_layer("blk.#", "encoder.layer.#", _JINA_V2_LAYER)}


def _flash_bert(attention: str, feed_forward: Table) -> Table:
    """BERT in the names of FlashAttention's library."""
    layer: Table = {
        **{"attn_qkv": f"{attention}.Wqkv", "attn_output": f"{attention}.out_proj", "attn_output_norm": "norm1"},
        **{"ffn_down": "mlp.fc2", "layer_output_norm": "norm2"},
        **feed_forward,
    }
    return {**_EMBEDDINGS, "token_embd_norm": "emb_ln", **per_layer("blk.#", "encoder.layers.#", layer)}


JINA_V3 = _flash_bert("mixer", {"ffn_up": "mlp.fc1"})
NOMIC = _flash_bert("attn", {"ffn_gate": "mlp.fc12", "ffn_up": "mlp.fc11"})
NOMIC_MOE = _flash_bert("attn", {"ffn_up": "mlp.fc1", "ffn_gate_inp": "mlp.router.layer"})
MODERN_BERT: Table = {
    "token_embd": "model.embeddings.tok_embeddings",
    "token_embd_norm": "model.embeddings.norm",
    "output_norm": "model.final_norm",
    **{"cls": "head.dense", "cls.norm": "head.norm", "cls.output": "classifier"},
    **per_layer(
        "blk.#",
        "model.layers.#",
        {
            **{"attn_norm": "attn_norm", "attn_qkv": "attn.Wqkv", "attn_output": "attn.Wo"},
            **{"ffn_norm": "mlp_norm", "ffn_up": "mlp.Wi", "ffn_down": "mlp.Wo"},
        },
    ),
}
NEO_BERT: Table = {
    **{
        "token_embd": "model.encoder",
        "enc.output_norm": "model.layer_norm",
        "cls": "dense",
        "cls.output": "classifier",
    },
    **per_layer(
        "blk.#",
        "model.transformer_encoder.#",
        {
            **{"attn_norm": "attention_norm", "attn_qkv": "qkv", "attn_output": "wo"},
            **{"ffn_norm": "ffn_norm", "ffn_up": "ffn.w12", "ffn_down": "ffn.w3"},
        },
    ),
}
EMBEDDING_GEMMA2 = decoder(
    FOUR_NORMS,
    {
        "inp_gate": "ple_block.per_layer_input_gate",
        "proj": "ple_block.per_layer_projection",
        "post_norm": "ple_block.post_per_layer_input_norm",
    },
    outer={
        "output": "model.embedding_projection",
        "per_layer_model_proj": "model.ple.per_layer_model_projection",
        "per_layer_proj_norm": "model.ple.per_layer_projection_norm",
    },
)
T5_ENCODER = _t5_stack("encoder", "enc", [("attn", "SelfAttention")])
T5_DECODER = _t5_stack("decoder", "dec", [("attn", "SelfAttention"), ("cross_attn", "EncDecAttention")])
