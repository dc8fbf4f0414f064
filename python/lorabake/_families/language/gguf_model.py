"""A model in llama.cpp's names: its own tensors, and the checkpoint's parameters that they were converted from."""

from collections.abc import Mapping, Sequence

from lorabake._base.errors import LorabakeError
from lorabake._base.names import GGUF_EMBEDDING, GGUF_HEAD, TOKEN_TABLES
from lorabake._base.remedies import Message, Remedy, advise
from lorabake._families import direct
from lorabake._families.hints import Hints
from lorabake._families.language import ollama, towers
from lorabake._families.language.architectures import ARCHITECTURES, RESCALED, Architecture
from lorabake._families.language.loading import add_loaded_names
from lorabake._families.language.orders import Sizes
from lorabake._families.language.rules import Table, trained_parameters
from lorabake._families.language.spellings import add_spellings
from lorabake._families.language.ties import add_shared_embedding
from lorabake._families.layout import DROPPED_ROLE, Component, Layout, Placement, Span, Tie
from lorabake._families.packed import Packing, PartSizes, joined_modules, split_modules
from lorabake._families.placements import Parameters, add_aliases, refused, whole
from lorabake._models.view import ModelView

MMPROJ_ARCHITECTURE = "clip"
# Linear layers that may have one output. ggml's writer, and so llama-quantize, stores those as vectors.
_ONE_ROW_LAYERS = ("ffn_gate_inp_shexp.weight", "cls.weight", "cls.output.weight")

# The converter fuses these or not, by option or by version, and only the tensor list tells.
_FUSED_QKV = Packing("attn_qkv", ("attn_q", "attn_k", "attn_v"), PartSizes.QKV, ("attn_output", "attn_out"))
_OTHER_FUSIONS = (
    Packing("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), (1, 1)),
    Packing("attn_qkv_gate", ("attn_qkv", "attn_gate"), PartSizes.ANY, ("ssm_out",), consumed_part=1),
    Packing("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), (1, 1)),
    *(
        Packing(f"{side}_down_inject", (f"{side}_down", f"{side}_inject"), PartSizes.ANY, (f"{side}_up",))
        for side in ("hc_attn", "hc_ffn")
    ),
)
FUSIONS = (_FUSED_QKV, *_OTHER_FUSIONS)

_HEAD_IS_EMBEDDING = (
    "this file has no embedding, so llama.cpp uses the output head as both, and a change would reach both. Merge into "
    "the model's folder and convert that"
)


def build_layout(view: ModelView, name: str, hints: Hints) -> Layout:
    """The layout of one GGUF of the architecture `name`. An unknown one answers only to its own tensors' names."""
    if name == MMPROJ_ARCHITECTURE:
        return _mmproj_layout(view, hints)
    if name in RESCALED and hints.names_are_mapped:
        raise LorabakeError("unsupported", _rescaled(name))
    architecture = _architecture(view, name)
    parameters = _stored_parameters(view, hints, architecture)
    if architecture and architecture.may_store_only_head and parameters.keys() & TOKEN_TABLES == {GGUF_HEAD}:
        parameters[GGUF_HEAD] = refused(parameters[GGUF_HEAD], _HEAD_IS_EMBEDDING)
    ties = _ties(view, name, parameters, architecture)
    if architecture is None:
        advice = _rescaled(name) if name in RESCALED else _unknown_conversion(f"the architecture {name!r}")
        return Layout(name, [_component(view, parameters, {}, hints)], name, ties, mismatch_advice=advice)

    trained = _trained(
        _reachable(_padded(parameters, architecture, hints), hints), architecture.tables, Sizes(view.metadata, name)
    )
    add_shared_embedding(trained)
    add_loaded_names(trained, _configs(ARCHITECTURES.get(name, architecture).all_model_types))
    add_spellings(trained, {}, hints, architecture)
    return Layout(
        name,
        [_component(view, parameters, trained, hints), *_dropped(architecture.dropped)],
        name,
        ties,
        has_transposed_experts=architecture.has_transposed_experts,
        flags_experts=architecture.flags_experts,
        has_converted_conv1d=architecture.has_conv1d,
    )


def _mmproj_layout(view: ModelView, hints: Hints) -> Layout:
    parameters = _stored_parameters(view, hints, None)
    tables = towers.tower_tables(view)
    trained = _trained(towers.with_feed_forward_in_order(parameters), tables, Sizes(view.metadata, "clip.vision"))
    add_loaded_names(trained, _configs(towers.model_types(view)))
    add_spellings(trained, {}, hints, Architecture())
    types = ", ".join(towers.projector_types(view)) or "unknown"
    advice = None if tables else _unknown_conversion(f"an mmproj file of the type {types}")
    components = [_component(view, parameters, trained, hints), *_dropped(towers.dropped_modules(view))]
    return Layout(f"mmproj ({types})", components, MMPROJ_ARCHITECTURE, mismatch_advice=advice)


def _architecture(view: ModelView, name: str) -> Architecture | None:
    found = ARCHITECTURES.get(name)
    variants = found.variants.items() if found else ()
    found = next((variant for key, variant in variants if f"{name}.{key}" in view.metadata), found)
    return ollama.amended(view, name, found)


def _configs(model_types: Sequence[str]) -> list[dict[str, str]]:
    return [{"model_type": model_type} for model_type in model_types]


def _dropped(modules: Mapping[str, Sequence[str]]) -> list[Component]:
    return [Component(name, DROPPED_ROLE, direct.wrapped(starts), is_absent=True) for name, starts in modules.items()]


def _rescaled(name: str) -> Message:
    return advise(
        f"The weights of the architecture {name!r} are not those that were trained: the converter {RESCALED[name]}",
        "merge into the model's safetensors folder and convert that",
    )


def _unknown_conversion(subject: str) -> Message:
    return advise(
        f"lorabake does not know how the converter arranges the weights of {subject}, and a wrong row order would "
        "spoil the model without an error",
        "use an adapter in llama.cpp's GGUF format",
        "merge into the model's safetensors folder",
        Remedy("name_map"),
    )


def _stored_parameters(view: ModelView, hints: Hints, architecture: Architecture | None) -> Parameters:
    """The file's tensors, and the parts of the fused ones."""
    parameters = direct.own_parameters(view)
    for name, target in parameters.items():
        if len(target.shape) == 1 and name.endswith(_ONE_ROW_LAYERS):
            parameters[name] = target._replace(shape=(1, *target.shape))
    qkv = _FUSED_QKV._replace(rows_per_input=2) if architecture and architecture.has_gated_queries else _FUSED_QKV
    # `attn_qkv` of a linear-attention layer is not made of these parts.
    attention = {name: one for name, one in parameters.items() if not _is_linear_attention(parameters, name)}
    parts = [*split_modules(attention, [qkv], _head_config(view), hints), *split_modules(parameters, _OTHER_FUSIONS)]
    add_aliases(parameters, parts)
    return parameters


def _is_linear_attention(parameters: Parameters, name: str) -> bool:
    return name.endswith("attn_qkv.weight") and name.replace("attn_qkv", "attn_gate") in parameters


def _head_config(view: ModelView) -> dict[str, object]:
    scope = view.gguf_architecture
    keys = {
        "num_attention_heads": "attention.head_count",
        "num_key_value_heads": "attention.head_count_kv",
        "head_dim": "attention.key_length",
        "v_head_dim": "attention.value_length",
    }
    return {field: view.metadata.get(f"{scope}.{key}") for field, key in keys.items()}


def _trained(parameters: Parameters, tables: Sequence[Table], sizes: Sizes) -> Parameters:
    trained: Parameters = {}
    for table in tables:
        trained = dict(trained_parameters(parameters, table, sizes)) | trained
    return trained


def _component(view: ModelView, stored: Parameters, trained: Parameters, hints: Hints) -> Component:
    add_aliases(stored, list(joined_modules(stored, [one for one in FUSIONS if hints.may_reach(one.packed)])))
    return direct.component(view, stored | {name: one for name, one in trained.items() if name not in stored})


def _reachable(parameters: Parameters, hints: Hints) -> Parameters:
    """The parameters without latent attention, unless an adapter may need it: it takes two placements a head."""
    if hints.may_reach("kv_b_proj"):
        return parameters
    return {name: target for name, target in parameters.items() if "attn_k_b." not in name}


def _padded(parameters: Parameters, architecture: Architecture, hints: Hints) -> Parameters:
    """The embedding at the size that the adapter saw, where the converter has cut unused rows from its end."""
    rows = architecture.padded_vocabulary
    if rows is None or not any(rows in shape for shape in hints.shapes.values()):
        return parameters
    padded = dict(parameters)
    for name in TOKEN_TABLES:
        if (table := parameters.get(name)) and len(table.shape) == 2 and rows - 64 <= table.shape[0] < rows:
            placement = Placement(name, Span(0, table.shape[0]))
            padded[name] = table._replace(shape=(rows, table.shape[1]), placements=(placement,))
    return padded


def _ties(view: ModelView, name: str, parameters: Parameters, architecture: Architecture | None) -> list[Tie]:
    """The tie of a file that uses its embedding as its head. Adds that head to the parameters."""
    has_head = architecture.has_head if architecture else view.metadata.get(f"{name}.attention.causal", True)
    if not has_head or GGUF_HEAD in parameters or GGUF_EMBEDDING not in parameters:
        return []
    parameters[GGUF_HEAD] = whole(GGUF_HEAD, parameters[GGUF_EMBEDDING].shape)
    refusal = None
    if "cls.output.weight" in parameters:
        refusal = "this file has a classifier in place of the output head"
    elif architecture is None:
        refusal = f"lorabake does not know whether llama.cpp takes a separate output head for {name}"
    elif not architecture.can_untie:
        refusal = f"llama.cpp always uses the embedding of {name} as its output head"
    return [Tie(view.role, GGUF_EMBEDDING, GGUF_HEAD, refusal)]
