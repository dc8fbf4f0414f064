"""Every config and header that a merge reads: the adapter's, the model's, its index, a pipeline's, a tokenizer's."""

from functools import partial

import ml_dtypes

from fuzz import outcomes
from fuzz.choices import Choices
from fuzz.containers import filled, gguf_bytes, pair, safetensors_bytes
from fuzz.documents import edited, encoded

_LAYER, _PEFT = "model.layers.0", "base_model.model."
_QUERY, _EXPERTS, _TABLE = f"{_LAYER}.self_attn.q_proj", f"{_LAYER}.mlp.experts", "model.embed_tokens"


def _safetensors(tensors, metadata=None):
    """A file is its document, and what writes that into a header. JSON files have None for that."""
    return metadata or {}, partial(safetensors_bytes, tensors)


def _json(**document):
    return document, None


def _peft(tensors, **config):
    return {
        "adapter/adapter_config.json": _json(**{"peft_type": "LORA", "r": 2, "lora_alpha": 4} | config),
        "adapter/adapter_model.safetensors": _safetensors({_PEFT + name: array for name, array in tensors.items()}),
    }


def _folder(tensors, **config):
    shards = {"a.safetensors": list(tensors)[:1], "b.safetensors": list(tensors)[1:]}
    weight_map = {name: shard for shard, names in shards.items() for name in names}
    return {
        "model/config.json": _json(**config),
        "model/model.safetensors.index.json": _json(metadata={"total_parameters": 9}, weight_map=weight_map),
        **{f"model/{shard}": _safetensors({name: tensors[name] for name in names}) for shard, names in shards.items()},
    }


_DECODER = {
    f"{_TABLE}.weight": filled(4, 8),
    f"{_QUERY}.weight": filled(8, 8),
    "model.layers.1.self_attn.qkv_proj.weight": filled(16, 8),
    f"{_EXPERTS}.down_proj": filled(2, 8, 4),
    "model.norm.weight": filled(8),
}
_SIZES = {"vocab_size": 4, "hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
_FP8 = {f"{_QUERY}.weight": filled(8, 8).astype(ml_dtypes.float8_e4m3fn), f"{_QUERY}.weight_scale": filled(2, 2)}
_RECORD = {"version": 1, "adapters": [{"name": "ink", "strength": 1, "sha256": "0"}]}
_GGUF_KEYS = {
    "general.architecture": "llama",
    "general.name": "Tiny",
    "llama.attention.head_count": 2,
    "llama.attention.head_count_kv": [1],
    "tokenizer.ggml.tokens": ["a", "b", "<end>", "<turn>"],
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": "{{ a }}",
    "split.count": 0,
    "comfy.gguf.orig_shape.blk.0.attn_q.weight": [8, 8],
    "lorabake.merged": _RECORD,
}
_GGUF_TENSORS = {
    "token_embd.weight": filled(4, 8),
    "blk.0.attn_q.weight": filled(8, 8),
    "blk.0.ffn_down_exps.weight": filled(2, 8, 4),
}
_LANGUAGE_MODELS = (
    _folder(_DECODER, model_type="llama", tie_word_embeddings=True, architectures=["LlamaForCausalLM"], **_SIZES)
    | {"model/generation_config.json": _json(eos_token_id=[2])},
    _folder(_DECODER, model_type="llava", text_config={"model_type": "qwen3_next", **_SIZES}, id2label={"0": "a"}),
    _folder(_DECODER | _FP8, model_type="llama", quantization_config={"weight_block_size": [4, 4]}),
    {"model": (_GGUF_KEYS, partial(gguf_bytes, _GGUF_TENSORS))},
)

_PAIR = pair(_QUERY, 8, 8)
_TOKENIZER = {
    "adapter/tokenizer_config.json": _json(
        chat_template=[{"name": "default", "template": "{{ b }}"}, {"name": "tools", "template": "{{ c }}"}],
        eos_token={"content": "<turn>"},
        added_tokens_decoder={"3": {"content": "<turn>"}},
    ),
    "adapter/tokenizer.json": _json(added_tokens=[{"id": 2, "content": "<end>"}], model={"vocab": {"a": 0}}),
}
_MLX_PAIR = {f"{_QUERY}.lora_a": filled(8, 2), f"{_QUERY}.lora_b": filled(2, 8)}
_LLAMA_CPP_KEYS = {"general.type": "adapter", "general.architecture": "llama", "adapter.lora.alpha": 4.0}
_LANGUAGE_ADAPTERS = (
    _peft(_PAIR, rank_pattern={"q_proj": 2}, alpha_pattern={r"layers\.\d+\.(self_attn|mlp).*": 3}, use_rslora=True),
    _peft(_PAIR, base_model_name_or_path="org/base", init_lora_weights=True, fan_in_fan_out=False) | _TOKENIZER,
    _peft(_PAIR | {f"{_QUERY}.lora_magnitude_vector": filled(8)}, use_dora=True, peft_version="0.22.0"),
    _peft(_PAIR | {"score.weight": filled(3, 8)}, modules_to_save=["score"], task_type="SEQ_CLS"),
    _peft({f"{_TABLE}.weight": filled(5, 8), "lm_head.weight": filled(5, 8)}, modules_to_save=["lm_head"]),
    _peft({f"{_TABLE}.trainable_tokens_delta": filled(2, 8)}, trainable_token_indices={"embed_tokens": [1, 3]}),
    _peft(pair(_EXPERTS, 8, 4, rank=4), target_parameters=["mlp.experts.down_proj"], peft_version="0.19.0"),
    _peft({f"{_QUERY}.ia3_l": filled(1, 8, 1)}, peft_type="IA3", feedforward_modules=".*q_proj"),
    _peft(
        {f"{_QUERY}.oft_R.weight": filled(1, 6)},
        peft_type="OFT",
        oft_block_size=4,
        block_share=True,
        num_cayley_neumann_terms=5,
        peft_version="0.22.0",
    ),
    {
        "adapter/adapter_config.json": _json(fine_tune_type="lora", lora_parameters={"rank": 2, "scale": 3}),
        "adapter/adapters.safetensors": _safetensors(_MLX_PAIR),
    },
    {"adapter": (_LLAMA_CPP_KEYS, partial(gguf_bytes, pair("blk.0.attn_q.weight", 8, 8, "lora_a", "lora_b")))},
)

_FLUX_LAYER = "double_blocks.0.img_attn.proj"
_FLUX = {f"{_FLUX_LAYER}.weight": filled(8, 8)}
_QUANTIZATION = {"_quantization_metadata": {"layers": {"other": {"format": "float8_e4m3fn"}}}}
_IMAGE_MODELS = (
    {"model": _safetensors(_FLUX, {"modelspec.title": "Tiny", "lorabake.merged": _RECORD, **_QUANTIZATION})},
    {
        "model/model_index.json": _json(transformer=["diffusers", "FluxTransformer2DModel"], vae=["diffusers", "VAE"]),
        "model/transformer/config.json": _json(_class_name="FluxTransformer2DModel", in_channels=8),
        "model/transformer/diffusion_pytorch_model.safetensors": _safetensors(_FLUX),
        "model/vae/config.json": _json(),
    },
)
_TRAINING = {
    "ss_network_alpha": "1",
    "ss_network_dim": "2",
    "ss_network_args": {"split_qkv": "True"},
    "ss_tag_frequency": {"set": {"ink": 3}},
    "trigger_words": ["ink"],
    "training_info": {"step": 1},
    "ss_sd_model_name": "base",
}
_IMAGE_ADAPTERS = [
    {"adapter": _safetensors(pair(f"transformer.{_FLUX_LAYER}", 8, 8), header)}
    for header in (
        {"lora_adapter_metadata": {"transformer.lora_alpha": 4, "transformer.alpha_pattern": {".*proj": 1}}},
        {"transformer.lora_alpha": "4", "transformer.rank_pattern": "{'proj': 2}", "transformer.use_dora": "False"},
        _TRAINING,
    )
]

_VOXCPM = _folder({"base_lm.norm.weight": filled(8), "enc_to_lm_proj.weight": filled(8, 8)}, architecture="voxcpm2") | {
    "adapter/lora_config.json": _json(
        lora_config={"r": 2, "alpha": 4, "enable_proj": True, "target_proj_modules": ["enc_to_lm_proj"]}
    ),
    "adapter/lora_weights.safetensors": _safetensors(pair("enc_to_lm_proj", 8, 8, "lora_A", "lora_B")),
}

_SCENES = (
    *(model | adapter for adapter in _LANGUAGE_ADAPTERS for model in _LANGUAGE_MODELS),
    *(model | adapter for adapter in _IMAGE_ADAPTERS for model in _IMAGE_MODELS * 2),
    *(_VOXCPM, _VOXCPM),
)
_WORDS = """
    peft_type LORA LOHA LOKR IA3 OFT TRAINABLE_TOKENS r lora_alpha alpha rank_pattern alpha_pattern use_dora use_rslora
    fan_in_fan_out modules_to_save target_parameters token_indices trainable_token_indices init_lora_weights pissa
    peft_version 0.18.1.dev0 use_cayley_neumann feedforward_modules task_type q_proj weight experts lm_head embed_tokens
    lora_parameters rank scale fine_tune_type dora enable_lm target_modules_lm model_type llama gpt2 gpt_oss falcon
    gpt_neox qwen3_5 whisper clip flux wan text_config architecture architectures tie_word_embeddings vocab_size
    v_head_dim n_head linear_num_key_heads id2label torch_dtype quantization_config quant_method fp8 a.safetensors
    b.safetensors config.json weight_map metadata unet transformer transformer_2 text_encoder vae CLIPTextModel
    chat_template default eos_token eos_token_id content id <end> general.architecture general.type general.alignment
    general.file_type split.count split.no llama.attention.key_length clip.projector_type adapter lorabake.merged
    lora_adapter_metadata transformer.r transformer.peft_type qwen2 head_dim strength format layers
""".split()  # noqa: SIM905 (as a list, a word a line)
_KEY_PARTS = """
    lora_A lora_B lora_A.weight lora_B.weight lora_a lora_b m weight bias alpha scale diff default base_layer lora_down
    lora_embedding_A lora_embedding_B lora_magnitude_vector dora_scale ia3_l oft_R.weight lokr_w1 lokr_w2 hada_w1_b
    trainable_tokens_delta modules_to_save out_proj experts gate_up_proj embed_tokens lm_head c_attn weight_scale 0 ٣
""".split()  # noqa: SIM905


def attempt(choices, folder):
    files = dict(choices.pick(_SCENES))
    route = choices.below(16)
    editable = [name for name, (document, _) in files.items() if document]
    edited_names = [choices.pick(editable) for _ in range(choices.pick((0, 1, 1, 1, 1, 2, 2, 3)))]
    for name in edited_names:
        files[name] = edited(choices, files[name][0], _WORDS), files[name][1]
    for _ in range(choices.pick((0, 0, 1, 2))):
        name = choices.pick([name for name, (_, write) in files.items() if write][::-1])
        document, write = files[name]
        files[name] = document, partial(write.func, _with_other_tensor(choices, *write.args))
    for name, (document, write) in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        as_json = partial(encoded, choices if name in edited_names else Choices(b""))
        (folder / name).write_bytes((write or as_json)(document))
    return _use(route, folder / "model", folder / "adapter", folder / "out", "adapter/tokenizer.json" in files)


def _with_other_tensor(choices, tensors):
    """A config is read against the tensors, so they must be able to disagree with it."""
    name = choices.pick(list(tensors))
    array, parts, kind = tensors[name], name.split("."), choices.below(4)
    if kind != 1:
        array = filled(*(choices.pick((2, 8, 1, 4, 0, 3, 6)) for _ in range(choices.below(5))))
    if kind > 0:
        start = max(len(parts) - choices.below(4), 0)
        parts[start : start + choices.below(3)] = [choices.pick(_KEY_PARTS)]
    return {key: other for key, other in tensors.items() if key != name or kind == 3} | {".".join(parts): array}


def _use(route, model, adapter, output, has_tokenizer):
    if route == 15:
        return outcomes.command("inspect", adapter, "-m", model, "-v")
    if route == 14:
        return outcomes.command("inspect", adapter)
    if route == 13:
        return outcomes.command("inspect", model, "-v")
    if route == 12:
        return outcomes.command("convert", "--lora", adapter, "-m", model, "-o", output.with_suffix(".gguf"))
    if route == 11:
        return outcomes.command("-m", model, "--lora", adapter, "-o", output, "-v", "--dry-run", "--skip-unmatched")
    tokenizer = adapter if has_tokenizer and route % 4 else None
    type_name = "f16" if route in (1, 9) else None
    return outcomes.merge(model, adapter, output, dry_run=route < 9, tokenizer_from=tokenizer, type=type_name)
