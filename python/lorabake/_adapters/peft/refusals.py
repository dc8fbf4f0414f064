"""What a PEFT config can ask for that has no right merge, with the reason and the remedy."""

import re

from lorabake._adapters.fields import Fields
from lorabake._base.errors import LorabakeError
from lorabake._base.text import listed, quoted

_IN_PEFT = "Merge it in PEFT, with merge_and_unload()."
_LIVE = "Load it at run time instead."

ACTIVATED_LORA = f"an activated LoRA acts only after its trigger tokens, which fixed weights cannot do. {_LIVE}"

_UNMERGEABLE_FIELDS = {
    "alora_invocation_tokens": ACTIVATED_LORA,
    "invocation_string": ACTIVATED_LORA,
    "arrow_config": f"Arrow chooses among adapters for each token, which fixed weights cannot do. {_LIVE}",
    "use_qalora": f"QA-LoRA pools the inputs by the groups of the quantized model that it was trained on. {_LIVE}",
    "layer_replication": f"it adapts a model with copied layers, whose numbers are not the base's. {_IN_PEFT}",
    "kasa_config": f"KaSA first truncates the base by SVD, and the file lacks the result. {_IN_PEFT}",
    "use_bdlora": f"one of BD-LoRA's factors is stored as diagonal blocks. {_IN_PEFT}",
    "enable_lora": "it is in PEFT 0.2's format for fused layers. Merge it with that release.",
    "coft": f"constrained OFT projects its rotations anew on loading. {_IN_PEFT}",
}

_PROMPT_METHODS = "PROMPT_TUNING MULTITASK_PROMPT_TUNING P_TUNING PREFIX_TUNING ADAPTION_PROMPT CPT CARTRIDGE"
_ROUTED_METHODS = "XLORA POLY"
MERGEABLE_METHODS = ("LORA", "LOHA", "LOKR", "IA3", "OFT", "TRAINABLE_TOKENS")

_BASE_KEEPING_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_BASE_ALTERING_INITS = re.compile(r"pissa(_niter_\d+)?|olora|corda|astra|lora_ga|loftq")

# Fields that the readers act on, and those that cannot change the merged weights.
_KNOWN_FIELDS = """
    peft_type r lora_alpha alpha rank_pattern alpha_pattern use_rslora use_dora fan_in_fan_out lora_bias bias
    modules_to_save trainable_token_indices token_indices target_parameters ensure_weight_tying init_lora_weights
    feedforward_modules oft_block_size block_share use_cayley_neumann num_cayley_neumann_terms

    task_type auto_mapping base_model_name_or_path revision inference_mode runtime_config merge_weights
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_tie target_modules_to_tie
    megatron_config megatron_core qalora_group_size velora_config monteclora_config
    loftq_config eva_config corda_config astra_config lora_ga_config init_weights init_ia3_weights
    use_effective_conv2d decompose_both decompose_factor rank_dropout_scale eps
"""
# What other trainers note down of their runs.
_BOOKKEEPING = re.compile(
    r"_.*|.*(version|dropout|dtype|_lr|_lr_ratio)|model_type|base_model(_name)?|description|(comment|note|remark)s?"
)


def check_mergeable(fields: Fields, method: str) -> None:
    if method not in MERGEABLE_METHODS:
        raise _refusal(fields, "peft_type", _why_not(method))
    for name, reason in _UNMERGEABLE_FIELDS.items():
        if fields.values.get(name):
            raise _refusal(fields, name, reason)
    _check_initialisation(fields)
    known = {*_KNOWN_FIELDS.split(), *_UNMERGEABLE_FIELDS}
    switched_on = (name for name, value in fields.values.items() if value and name not in known)
    if unknown := [f'"{name[:100]}"' for name in switched_on if not _BOOKKEEPING.fullmatch(name)]:
        raise LorabakeError(
            "unsupported",
            f"{fields.label} switches on {listed(unknown)}, which lorabake does not know and which may change the "
            f"result. If it has no effect on the trained weights, remove it from the config. Otherwise: {_IN_PEFT}",
        )


def _why_not(method: str) -> str:
    if method in _PROMPT_METHODS.split():
        return f"it adds learned tokens to the input and changes no weight. {_LIVE}"
    if method in _ROUTED_METHODS.split():
        return f"it mixes adapters anew for each input, which fixed weights cannot do. {_LIVE}"
    return f"lorabake merges PEFT's {', '.join(MERGEABLE_METHODS)}. {_IN_PEFT}"


def _check_initialisation(fields: Fields) -> None:
    name = "init_lora_weights"
    init = str(fields.values.get(name) or False)[:100].lower()
    if init in _BASE_KEEPING_INITS:
        return
    verb = "rewrote" if _BASE_ALTERING_INITS.fullmatch(init) else "is unknown, and may have rewritten"
    conversion = "" if init == "loftq" else "Save it again with path_initial_model_for_weight_conversion. Or: "
    raise _refusal(
        fields,
        name,
        f"this initialisation {verb} the base weights. The factors belong to that changed base, which the file "
        f"lacks. {conversion}If the model that you merge into is that changed base, set {name} to true.",
    )


def _refusal(fields: Fields, name: str, reason: str) -> LorabakeError:
    setting = f"{name} is {quoted(fields.values.get(name))}"
    return LorabakeError("unsupported", f"{fields.label}: {setting}, so the adapter cannot be merged: {reason}")
