"""The algorithms that PEFT saves and lorabake merges, one row each. The core holds their arithmetic.

One whose tensors the core reads as PEFT saves them needs only its row. Any other also needs a step in
`resolve_algorithms`, in csrc/trainers/peft/.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Algorithm:
    peft_type: str
    # Patterns for the suffixes that the adapter's name follows, in a state dict that was saved by hand.
    named_suffixes: tuple[str, ...]
    parts: str  # an expression for the canonical suffixes of its tensors
    switched_parts: Mapping[str, str] = field(default_factory=dict)  # more suffixes, and the field that announces each
    # The algorithm's own fields of the config, which are acted on or cannot change the merged weights.
    fields: tuple[str, ...] = ()
    model_dependent_fields: tuple[str, ...] = ()  # more of those: if one is set, the meaning depends on the model
    alpha_field: str = "lora_alpha"
    ranked_factors: tuple[str, ...] = ()  # the factors whose first axis is the rank; none if there is no scale
    whole_factors: tuple[str, ...] = ()  # a module that has all of these has a scale, but no rank
    needs_orientation: bool = False  # its tensors do not show whether a layer is stored as [in, out]


ALGORITHMS = (
    Algorithm(
        "LORA",
        ("lora_[AB]", "lora_embedding_[AB]", "lora_magnitude_vector"),
        r"lora_(down|up)\.weight|lora_embedding_[AB]",
        {"lora_magnitude_vector": "use_dora", "dora_scale": "use_dora", "lora_up.bias": "lora_bias"},
        fields=("lora_alpha", "use_rslora", "use_dora", "lora_bias", "init_lora_weights"),
        model_dependent_fields=("target_parameters", "trainable_token_indices"),
        ranked_factors=("lora_A.weight", "lora_embedding_A"),
    ),
    Algorithm(
        "LOHA",
        (r"hada_\w+",),
        r"hada_\w+",
        fields=("use_effective_conv2d",),
        alpha_field="alpha",
        ranked_factors=("hada_w1_b",),
    ),
    Algorithm(
        "LOKR",
        (r"lokr_\w+",),
        r"lokr_\w+",
        fields=("use_effective_conv2d", "decompose_both", "decompose_factor", "rank_dropout_scale"),
        alpha_field="alpha",
        ranked_factors=("lokr_w2_b", "lokr_w1_b"),
        whole_factors=("lokr_w1", "lokr_w2"),
    ),
    Algorithm("IA3", ("ia3_l",), "ia3_l", fields=("feedforward_modules", "init_ia3_weights"), needs_orientation=True),
    Algorithm(
        "OFT",
        ("oft_R",),
        r"oft_R\.weight",
        fields=("oft_block_size", "use_cayley_neumann", "num_cayley_neumann_terms", "eps"),
        model_dependent_fields=("block_share",),
        needs_orientation=True,
    ),
    Algorithm(
        "TRAINABLE_TOKENS",
        (r"trainable_tokens_\w+",),
        "trainable_tokens_delta",
        model_dependent_fields=("token_indices",),
    ),
)
