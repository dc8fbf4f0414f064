"""The programs that train adapters for language models. Where several rows fit a file, the first names it."""

from lorabake_tables.trainers.schema import ANY, ExpertPacking, Refusal, RopeExport, Sign, Trainer

_AS_PEFT = "As PEFT"
_AS_MLX = "`lora_parameters.scale`"
_SET = r"(?!False$)(?s:.+)"

_UNSLOTH_FIELDS = ("unsloth_training_method", "unsloth_load_in_4bit", "unsloth_fused_expert_lora")
# PEFT writes one of these with every config. An exporter that makes its own writes none.
_PEFT_ALONE = ("peft_version", "megatron_core", "layers_pattern", "revision", "merge_weights")
# What the exporters of Tinker and of Megatron-Bridge both write.
_EXPORTED = {
    "inference_mode": "True",
    "init_lora_weights": "True",
    "fan_in_fan_out": "False",
    "task_type": "CAUSAL_LM",
    "rank_pattern": ANY,
    "alpha_pattern": ANY,
}
_MAGNITUDE = r".*\.lora_magnitude_vector"

LANGUAGE_TRAINERS = (
    Trainer(
        "ms-swift",
        "4.6.0",
        "PEFT",
        (Sign(file="additional_config.json"), Sign(file="vit.safetensors")),
        recognised_by="`additional_config.json`, `vit.safetensors` or `swift_type`",
        scale=_AS_PEFT,
        side_files=("vit.safetensors",),
        separate_heads=("scoring_head.safetensors", "joint_head.safetensors"),
        refusals=(
            Refusal(
                Sign(config={"swift_type": ANY}),
                "it is in ms-swift's own format (swift_type), which can keep trained weights in other folders. Convert "
                "it with Swift.save_to_peft_format(), or merge it in ms-swift.",
            ),
        ),
    ),
    Trainer(
        "LLaVA",
        "c121f04",
        "PEFT",
        (Sign(file="non_lora_trainables.bin"),),
        recognised_by="`non_lora_trainables.bin`",
        scale=_AS_PEFT,
        side_files=("non_lora_trainables.bin",),
    ),
    Trainer(
        "LLaMA-Factory",
        "0.9.5",
        "PEFT",
        (Sign(file="value_head.safetensors"), Sign(file="value_head.bin"), Sign(folder="pissa_converted")),
        recognised_by="A value head, or its folders for PiSSA",
        scale=_AS_PEFT,
        separate_heads=("value_head.safetensors", "value_head.bin"),
        refusals=tuple(
            Refusal(
                sign,
                "it holds PiSSA's factors, which belong to a rewritten base. Merge the folder pissa_converted, which "
                "LLaMA-Factory writes at the end of the run.",
            )
            for sign in (Sign(folder="pissa_init"), Sign(folder="pissa_backup"), Sign(file="pissa_converted"))
        ),
    ),
    Trainer(
        "Axolotl",
        "0.21.0",
        "PEFT",
        (),
        recognised_by="Only what is refused: `nvfp4_merge_aware`, MixLoRA, ReLoRA",
        scale=_AS_PEFT,
        refusals=(
            Refusal(
                Sign(config={"nvfp4_merge_aware": _SET}),
                "it was trained through one NVFP4 quantizer (nvfp4_merge_aware), and only that quantizer's rounding "
                "gives the trained model. Merge it with `axolotl merge-lora`.",
            ),
            Refusal(
                Sign(file="mixlora_model.safetensors"),
                "mixlora_model.safetensors holds experts that a router mixes anew for each token, which fixed weights "
                "cannot do. Load it at run time instead.",
            ),
            Refusal(
                Sign(file="relora"),
                "ReLoRA has merged earlier adapters into the base, and this one belongs to the result. Use the whole "
                "model that Axolotl saves at the end of the run.",
            ),
        ),
    ),
    Trainer(
        "Unsloth on a Mac",
        "2026.10.9",
        "MLX",
        tuple(
            Sign(config={name: ANY, "fine_tune_type": ANY})
            for name in ("unsloth_mlx_lora_module_paths", "requires_unsloth_mlx_runtime_quantization", "use_cce")
        ),
        recognised_by="`unsloth_mlx_*` or `use_cce`, beside MLX's fields",
        scale=f"{_AS_MLX}, or the module's entry in `unsloth_mlx_lora_module_scales`",
        module_scales="unsloth_mlx_lora_module_scales",
        module_ranks="unsloth_mlx_lora_module_ranks",
    ),
    Trainer(
        "Unsloth",
        "2026.10.9",
        "PEFT",
        tuple(Sign(config={name: ANY}) for name in ("auto_mapping.unsloth_fixed", *_UNSLOTH_FIELDS)),
        recognised_by="`auto_mapping.unsloth_fixed`, or a field of its own or its Studio's",
        scale=_AS_PEFT,
        order="[Experts](#fused-experts) in either order, or gpt-oss's as lists",
        harmless_fields=_UNSLOTH_FIELDS,
        separate_heads=("joint_head.safetensors",),
        renames=((r"(.*\.router)\.linear", r"\1"),),
        expert_packing=ExpertPacking(
            when_grouped="Unsloth before 2026.9.6 trained it, without UNSLOTH_MOE_LORA_MERGED=1",
            record="unsloth_fused_expert_lora",
            spared_architectures=("olmoe", "qwen2moe", "granitemoe", "granitehybrid", "llama4"),
        ),
    ),
    Trainer(
        "torchtune",
        "0.6.1",
        "PEFT",
        (
            Sign(config={"trainer": "torchtune"}),
            Sign(file="adapter_model.pt", config={"target_modules": ANY}, lacks=("task_type", *_PEFT_ALONE)),
            Sign(key=_MAGNITUDE, config={"target_modules": ANY}, lacks=("use_dora", "task_type", *_PEFT_ALONE)),
        ),
        recognised_by="Its short config, with `adapter_model.pt`, DoRA's magnitudes or an added `trainer`; refused on "
        "Qwen without those",
        scale=_AS_PEFT,
        order="In `q_proj` and `k_proj`, DoRA's magnitudes and Qwen's `lora_B` are put back in order",
        harmless_fields=("trainer",),
        unannounced=(_MAGNITUDE,),
        rope_export=RopeExport(("qwen2", "qwen3", "qwen3moe"), ("r", "lora_alpha", "target_modules", "peft_type")),
    ),
    Trainer(
        "verl",
        "0.9.1",
        "PEFT",
        (),
        recognised_by="Only what is refused: an export with `lora_alpha` 0",
        scale=_AS_PEFT,
        refusals=(
            Refusal(
                Sign(config={"lora_alpha": r"0(\.0)?", "inference_mode": "False"}),
                "its lora_alpha is 0, which verl's exporter writes when it does not know the alpha, and which would "
                "leave the model unchanged. Set lora_alpha to the value in the training run's settings.",
            ),
        ),
    ),
    Trainer(
        "Megatron-Bridge",
        "0.6.2, 0.8.0",
        "PEFT",
        (Sign(config={**_EXPORTED, "use_dora": ANY, "use_rslora": "False"}, lacks=_PEFT_ALONE),),
        recognised_by="The set of fields that it exports",
        scale=_AS_PEFT,
        order="[Experts](#fused-experts) in either order, or as 3-D factors",
        expert_packing=ExpertPacking("Megatron-Bridge 0.6 or earlier exported it", groups_if_transposed=True),
    ),
    Trainer(
        "Tinker",
        "cookbook 0.8.1",
        "PEFT",
        (
            Sign(key=r".*\.(unembed_tokens|experts\.w[123]|in_proj_q)\.lora_A\.weight"),
            Sign(config=_EXPORTED, lacks=("use_dora", "use_rslora", *_PEFT_ALONE)),
        ),
        recognised_by="Its own names, such as `unembed_tokens`, or the set of fields that it exports",
        scale=_AS_PEFT,
        order="[Experts](#fused-experts) as 3-D factors. `unembed_tokens` changes the head alone, a tied one too",
        renames=(
            # Its exporter gives the head's pair the embedding's name, if the two are tied.
            (r"(\w+\.)*(un)?embed_tokens|model\.lm_head", "lm_head"),
            (r"(.*\.experts)\.w1", r"\1.gate_proj"),
            (r"(.*\.experts)\.w[13]", r"\1.up_proj"),  # w1, in experts that have no gate
            (r"(.*\.experts)\.w2", r"\1.down_proj"),
            (r"(model\.layers\.\d+)\.attn\.([qkvo]_proj)", r"\1.self_attn.\2"),  # gpt-oss
        ),
        placeholders=(".experts.w3",),
    ),
    Trainer("TRL", "1.20.0", "PEFT", (), recognised_by="Nothing: PEFT saves its adapters", scale=_AS_PEFT),
    Trainer(
        "mlx-vlm",
        "0.3.9, 0.8.6",
        "MLX",
        (
            Sign(key=r".*\.A", config={"rank": ANY}),
            Sign(header={"training_iteration": ANY}, config={"fine_tune_type": ANY}),
        ),
        recognised_by="Factors named `A` and `B`, or `training_iteration` in the header",
        scale=f"{_AS_MLX}; refused without it",
        factor_names=("A", "B"),
        refusals=(
            Refusal(
                Sign(key=r".*\.A", config={"rank": ANY}, lacks=("lora_parameters",)),
                "mlx-vlm multiplied such factors by alpha in its early releases, such as 0.3.9, and by alpha / rank in "
                "later ones, and their files look alike. See which LoRaLayer does in the release that trained it, and "
                'add that number to the config: "lora_parameters": {"scale": NUMBER}.',
            ),
        ),
    ),
    Trainer(
        "MLX-LM",
        "0.32.2",
        "MLX",
        (Sign(config={"iters": ANY, "adapter_path": ANY}, lacks=("peft_type",)),),
        recognised_by="Its options `iters` and `adapter_path` in the config",
        scale=_AS_MLX,
        order="[Whole weights](#mlx) are put back into the model's form",
    ),
)
