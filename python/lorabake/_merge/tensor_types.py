"""Each output tensor's type: what the user asked for, within what the consumers of the file can load."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from lorabake import _core
from lorabake._base.dtypes import bits, fits_rows, is_decodable, is_quantized, type_table
from lorabake._base.errors import LorabakeError
from lorabake._base.names import TOKEN_TABLES
from lorabake._base.patterns import BoundedPattern
from lorabake._base.remedies import Remedy, advise
from lorabake._base.text import first_of
from lorabake._merge import mixes
from lorabake._merge.tensors import ModelPlan, PlannedTensor
from lorabake._models.view import MMPROJ_ROLE, ModelView

FLOATS = ("F32", "F16", "BF16")

# What stable-diffusion.cpp never converts.
_DIFFUSION_EXCLUDED = re.compile(
    r"\.(bias|scale|weight_scale)$|(img_in|txt_in|time_in|vector_in|guidance_in|final_layer|time_embed|label_emb)\."
    r"|(x|t|y|context)_embedder\.|pos_embed|embedding"
)
# What a single type spares in a model for llama.cpp, besides what llama-quantize does: all that is named like it.
_LLAMA_CPP_EXCLUDED = re.compile(
    r"_norm\.|ffn_gate_inp|ffn_router|_gate_tid2eid|engram_gate|position_embd|pos_embd|token_types|conv|patch_embd"
    r"|time_mix_(first|[wvag][012]|decay_w|lerp)|rel_b|rel_pos|indexer\."
)

# `general.file_type` of a file that is mostly of one type: for K-quants, the mix that is closest to pure.
_FILE_TYPES = {
    **{"F32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q8_0": 7, "Q5_0": 8, "Q5_1": 9, "Q2_K": 10, "Q3_K": 11, "Q4_K": 14},
    **{"Q5_K": 16, "Q6_K": 18, "IQ2_XXS": 19, "IQ2_XS": 20, "IQ3_XXS": 23, "IQ1_S": 24, "IQ4_NL": 25, "IQ3_S": 26},
    **{"IQ2_S": 28, "IQ4_XS": 30, "IQ1_M": 31, "BF16": 32, "TQ1_0": 36, "TQ2_0": 37, "MXFP4": 38, "NVFP4": 39},
    **{"Q1_0": 40, "Q2_0": 41, "F8_E4M3": 42},
}
_QUANTIZATION_VERSION = 2
_DTYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class TypeRequest:
    """The types that the user asked for, in upper case."""

    type: str | None  # for a mix, the type of most tensors
    merged_type: str | None
    rules: Sequence[tuple[BoundedPattern, str]]
    mix: mixes.Mix | None

    @classmethod
    def parse(
        cls, type: str | None, merged_type: str | None, rules: str | Sequence[tuple[str, str]] | None
    ) -> "TypeRequest":
        rules = list(rules.items()) if isinstance(rules, Mapping) else rules
        pairs = [rule.strip().split("=", 1) for rule in rules.split(",") if rule] if isinstance(rules, str) else rules
        mix = None if type is None else _mix_named(type)
        return cls(
            mix.type if mix else None if type is None else _type_name(type),
            None if merged_type is None else _type_name(merged_type),
            [_rule(pair) for pair in pairs or ()],
            mix,
        )

    @property
    def names(self) -> list[str]:
        return [name for name in (self.type, self.merged_type, *(name for _, name in self.rules)) if name]

    @property
    def needs_gguf(self) -> bool:
        return not all(type_table()[name].in_safetensors for name in self.names)

    def ruled(self, tensor_name: str) -> str | None:
        """The type that a rule asks for, which is final."""
        return next((name for pattern, name in self.rules if pattern.search(tensor_name)), None)

    def mix_of(self, view: ModelView) -> mixes.Mix | None:
        """A mix is the language model's. Its projector keeps its types."""
        return None if view.role == MMPROJ_ROLE else self.mix


def conversion_advice(view: ModelView) -> str:
    """For a model in transformers' names, of which a GGUF is wanted."""
    return (
        f"{view.label} is a Hugging Face model, and making a GGUF of it is the job of llama.cpp's "
        f"convert_hf_to_gguf.py. Run `python convert_hf_to_gguf.py {view.label} --outfile base.gguf` and merge "
        "into base.gguf, or merge into a folder and convert that."
    )


def check_format(plan: ModelPlan, request: TypeRequest, *, has_denoiser: bool) -> None:
    """Refuses a type that the result's format cannot hold, and a change of format that nothing could load."""
    view = plan.view
    for name in request.names:
        if not _holds(plan.format, name):
            remedy = "Give the output the suffix .gguf" if plan.format == "safetensors" else "Use f8_e4m3"
            raise LorabakeError("invalid_argument", f"A {plan.format} file cannot hold {name}. {remedy}.")
    if plan.format == view.format:
        return
    if plan.format == "gguf" and view.kind == "transformers" and not has_denoiser:  # ACE-Step is both
        raise LorabakeError("unsupported", conversion_advice(view))
    if plan.format == "safetensors" and view.kind == "llama.cpp":
        raise LorabakeError(
            "unsupported",
            f"{view.label} has llama.cpp's tensor names and row orders, which nothing reads from safetensors. "
            "Give the output the suffix .gguf, or merge into the Hugging Face model.",
        )


def choose_types(plan: ModelPlan, request: TypeRequest, *, has_imatrix: bool, is_calibrated: bool) -> None:
    """Sets each tensor's type."""
    if not request.names and not plan.is_converted:
        return
    for_llama_cpp = plan.view.kind == "llama.cpp"
    asked = _asked_types(plan, request, has_imatrix, is_calibrated)
    misfits = []
    for tensor in plan.tensors.values():
        ruled = request.ruled(tensor.name)
        wanted = ruled or asked.get(tensor.name)
        if wanted and _may_convert(tensor, wanted, plan, request):
            if fits_rows(wanted, tensor.shape):
                tensor.type = wanted
            else:
                tensor.type = fitting_type(tensor, wanted) if for_llama_cpp else tensor.type
                misfits += [tensor.name] if len(tensor.shape) == 2 else []  # no one expects it of a convolution
        if plan.is_converted and not (wanted == tensor.type or _survives(plan.format, tensor.type)):
            tensor.type = _widened_for(plan, tensor)
        if request.merged_type and tensor.is_touched and not ruled:
            narrow, tensor.type = tensor.type, widened(tensor, request.merged_type)
            misfits += [] if tensor.type in (narrow, request.merged_type) else [tensor.name]
    plan.warnings += _type_warnings(plan, request, list(dict.fromkeys(misfits)))


def _asked_types(
    plan: ModelPlan, request: TypeRequest, has_imatrix: bool, is_calibrated: bool
) -> Mapping[str, str | None]:
    """What `request.type` asks for each tensor."""
    view, shapes = plan.view, {name: tensor.shape for name, tensor in plan.tensors.items()}
    if request.mix:
        if not request.mix_of(view):
            return {}
        if view.kind != "llama.cpp":
            problem = f"{request.mix.name} is a mix for llama.cpp's language models, and {view.label} is not one"
            raise LorabakeError("unsupported", advise(problem, Remedy("type", request.mix.type.lower())))
        return mixes.mix_types(request.mix, view, shapes, has_imatrix)
    asked = dict.fromkeys(shapes, request.type)
    if is_calibrated and request.type and is_quantized(request.type):
        # A token table cannot be calibrated, and in a narrow type it would cost more than calibration gains.
        tables = mixes.table_types(mixes.mix_of_type(request.type), view, shapes)
        asked |= {name: fitting_type(plan.tensors[name], wanted) for name, wanted in tables.items()}
    return asked


def idle_rule_warnings(plans: Sequence[ModelPlan], request: TypeRequest) -> list[str]:
    names = [name for plan in plans for name in plan.tensors]
    idle = (pattern.pattern for pattern, _ in request.rules if not any(map(pattern.search, names)))
    return [f"The type rule {pattern} matches no tensor of the model." for pattern in idle]


def _type_warnings(plan: ModelPlan, request: TypeRequest, misfits: Sequence[str]) -> Iterator[str]:
    if misfits:
        example = plan.tensors[misfits[0]]
        yield (
            f"The rows of {first_of(misfits)} do not fit the blocks of the type that was asked for: "
            f"that one has rows of {example.shape[-1]}, and is stored as {example.type}."
        )
    touched = [tensor for tensor in plan.tensors.values() if tensor.is_touched and tensor.name not in misfits]
    if request.merged_type and touched and all(bits(tensor.type) > bits(request.merged_type) for tensor in touched):
        yield f"The merged type only widens, and every merged tensor is wider than {request.merged_type}."


def widened(tensor: PlannedTensor, merged_type: str) -> str:
    """The tensor's type under `merged_type`. One that is as wide already stays, as BF16 does in llama-export-lora."""
    return _core.widened(tensor.shape, tensor.type, merged_type)


def fitting_type(tensor: PlannedTensor, wanted: str) -> str:
    """`wanted`, or llama-quantize's substitute for it if the rows do not fit its blocks."""
    return _core.fitting_type(tensor.shape, wanted)


def record_types(plan: ModelPlan, request: TypeRequest) -> None:
    """Makes the result's metadata and config name its types."""
    _label_file_type(plan, request)
    if plan.is_folder:
        _record_dtype(plan)


def _record_dtype(plan: ModelPlan) -> None:
    """Sets the config's dtype. transformers casts to it on loading, which would round a widened merge away again."""
    floats = [tensor for tensor in plan.tensors.values() if tensor.type in FLOATS]
    if any(tensor.is_retyped for tensor in floats):
        written = {tensor.type for tensor in floats if tensor.is_retyped or tensor.is_touched}
        name = _DTYPE_NAMES[written.pop() if len(written) == 1 else "F32"]  # F16 and BF16 do not hold each other
        for section in plan.config_sections():
            section.update({key: name for key in ("dtype", "torch_dtype") if section.get(key)})


def _label_file_type(plan: ModelPlan, request: TypeRequest) -> None:
    """Sets `general.file_type`. A mix keeps its label, such as Q4_K_M, for as long as its main type stays."""
    tensors, mix = plan.tensors.values(), request.mix_of(plan.view)
    if plan.format != "gguf" or not (mix or plan.is_converted or any(tensor.is_retyped for tensor in tensors)):
        return
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1 and tensor.name not in TOKEN_TABLES] or tensors
    before = _main_type((tensor.source.type, tensor.shape) for tensor in matrices)
    after = _main_type((tensor.type, tensor.shape) for tensor in matrices)
    if mix and after != request.merged_type:
        plan.metadata["general.file_type"] = mix.file_type
    elif mix or plan.is_converted or after != before:
        plan.metadata["general.file_type"] = _FILE_TYPES.get(after)
    if any(is_quantized(tensor.type) for tensor in tensors):
        plan.metadata["general.quantization_version"] = _QUANTIZATION_VERSION


def _main_type(tensors: Iterable[tuple[str, tuple[int, ...]]]) -> str:
    weights: Counter[str] = Counter()
    for type_name, shape in tensors:
        weights[type_name] += math.prod(shape)
    return weights.most_common(1)[0][0]


def _may_convert(tensor: PlannedTensor, wanted: str, plan: ModelPlan, request: TypeRequest) -> bool:
    for_llama_cpp, is_language = plan.view.kind == "llama.cpp", plan.view.kind == "transformers"
    if tensor.content is not None or tensor.keeps_type or not is_decodable(tensor.type) or 0 in tensor.shape:
        return False
    if len(tensor.shape) < 2 and (for_llama_cpp or wanted not in FLOATS):
        return False
    if for_llama_cpp:
        is_excluded = not request.mix_of(plan.view) and _LLAMA_CPP_EXCLUDED.search(tensor.name)
        return not is_excluded and not mixes.is_spared(tensor.name, plan.view.gguf_architecture)
    return (is_language and wanted in FLOATS) or not _DIFFUSION_EXCLUDED.search(tensor.name)


def _holds(file_format: str, type_name: str) -> bool:
    info = type_table()[type_name]
    return info.in_safetensors if file_format == "safetensors" else info.ggml_id >= 0


def _survives(file_format: str, type_name: str) -> bool:
    """Whether a conversion keeps this type. GGUF has an fp8 type, but few of its readers know it."""
    return _holds(file_format, type_name) and not (file_format == "gguf" and type_name.startswith("F8"))


def _widened_for(plan: ModelPlan, tensor: PlannedTensor) -> str:
    if not is_decodable(tensor.type):
        problem = f"{tensor.name} of {plan.view.label} is {tensor.type}, which {plan.format} cannot hold"
        raise LorabakeError("unsupported", f"{problem}. Keep the output in {plan.view.format}.")
    return "F16"


def _mix_named(given: str) -> mixes.Mix | None:
    name = str(given).strip().upper()
    return None if name in type_table() else mixes.MIXES.get(name.removesuffix(mixes.SUFFIX))


def _type_name(given: str) -> str:
    name = str(given).strip().upper()
    writable = [name for name, info in type_table().items() if info.encodable]
    if name in writable:
        return name
    if mix := _mix_named(name):
        problem = f"{given} is a mix of types, which only a whole model can have"
        raise LorabakeError("invalid_argument", advise(problem, f"use {mix.type.lower()}", Remedy("type", given)))
    named = ", ".join(name for name in mixes.MIXES if name not in writable)
    raise LorabakeError(
        "invalid_argument",
        f"{given!r} is not a type that can be written. The types are {', '.join(writable).lower()}. The mixes are "
        f"{named}, and llama-quantize's others with {mixes.SUFFIX} after their names.",
    )


def _rule(pair: Sequence[str]) -> tuple[BoundedPattern, str]:
    try:
        pattern, type_name = pair
        return BoundedPattern(pattern), _type_name(type_name)
    except (TypeError, ValueError, re.error) as error:
        shown = "=".join(map(str, pair)) if isinstance(pair, list | tuple) else pair
        detail = f" ({error})" if isinstance(error, re.error) else ""
        message = f"The type rule {shown!r} is not of the form REGEX=TYPE{detail}."
        raise LorabakeError("invalid_argument", message) from None
