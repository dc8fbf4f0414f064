"""What a merge may do to a caller's arrays: change their values alone, and write each byte once."""

from collections.abc import Sequence

from lorabake._base.adapter import Adapter, rule_factor
from lorabake._base.errors import LorabakeError, unworded
from lorabake._base.files import os_errors
from lorabake._base.remedies import advise
from lorabake._core import Tie, check_fp8_is_unscaled, layer_behind
from lorabake._merge.bind import BindCache, Bound, bind
from lorabake._merge.options import Options
from lorabake._merge.scales import Scales
from lorabake._merge.tensors import ModelPlan
from lorabake._models.resident import Resident
from lorabake._models.view import TensorKey

_UNTIE = "give the head memory of its own, and set tie_word_embeddings to false in the config"
_INTO_A_FILE = "Arrays in memory cannot be resized or added. Merge into a file with apply_lora, and load that"
_READ_ONLY = "is read-only. Give the model a writable copy of it, or use apply_to_copy"
_GIVE_METADATA = "give the GGUF's `metadata`, without which llama.cpp's names cannot be reached by Hugging Face's"


def bind_arrays(
    resident: Resident, adapters: Sequence[Adapter], options: Options, cache: BindCache | None = None
) -> Bound:
    """`bind`, whose refusal also says where the arrays' metadata may be what is missing."""
    try:
        with os_errors("read the adapters"):
            return bind(resident.views, adapters, options.name_map, options.skip_unmatched, cache=cache)
    except LorabakeError as error:
        lacks_metadata = any(view.format != "gguf" and view.kind == "llama.cpp" for view in resident.views)
        if lacks_metadata and error.code in ("wrong_model", "unmatched_keys"):
            raise LorabakeError(error.code, advise(unworded(error), _GIVE_METADATA)) from None
        raise


def plans_in_place(resident: Resident, bound: Bound) -> list[ModelPlan]:
    """For `Plan`: each model with its touched arrays, each under one name. Refuses what the arrays cannot take."""
    _check_sizes(resident, bound)
    _check_ties(resident, bound)
    written: dict[TensorKey, None] = {}
    for key in bound.touched:
        others = resident.overlaps.of(key)
        if not any(other in written for other in others):
            check_writable(resident, key, _meant_alike(key, bound) if others else ())
            written[key] = None
            for scale in _layer_scales(bound, key):
                check_writable(resident, scale)
                written[scale] = None
    plans = [
        ModelPlan.of_arrays(view, (name for role, name in written if role == view.role)) for view in resident.views
    ]
    for plan in plans:
        _check_scales(resident, plan)
    return plans


def _layer_scales(bound: Bound, key: TensorKey) -> list[TensorKey]:
    """The tensors that are written with this one, if it is a quantized layer."""
    role, name = key
    layer = layer_behind(bound.tensors[role][name])
    return [(role, scale.name) for scale in layer.scales] if layer else []


def check_writable(resident: Resident, key: TensorKey, meant: Sequence[TensorKey] = ()) -> None:
    """Refuses an array that cannot be written, or whose writing would change another that is not `meant` to."""
    _check_usable(resident, key, is_written=True)
    for other in resident.overlaps.of(key):
        if not resident.overlaps.is_alias(key, other):
            problem = f"{key[1]} overlaps {other[1]} in memory, which would change with it"
            raise LorabakeError("unsupported", f"{problem}. Give only one of the two views, or separate them.")
        if other not in meant:
            raise LorabakeError(
                "unsupported",
                f"{key[1]} and {other[1]} share their memory, and the adapters change them apart. Give each its "
                "own memory; or, if the change of one is meant for both, leave the other out.",
            )


def _check_usable(resident: Resident, key: TensorKey, is_written: bool) -> None:
    array = resident.arrays[key]
    is_locked = is_written and not (array.problem or resident.is_copied) and resident.is_read_only(key)
    if problem := array.problem or (_READ_ONLY if is_locked else None):
        raise LorabakeError("invalid_argument", f"An adapter needs {key[1]}, which {problem}.")


def _check_sizes(resident: Resident, bound: Bound) -> None:
    for adapter in bound.adapters:
        if adapter.request.strength and (added := adapter.resolved.new_tensors):
            problem = f"{adapter.opened.name} brings {added[0].name}, a module that the model lacks"
            raise LorabakeError("unsupported", f"{problem}. {_INTO_A_FILE}.")
    for key, touched in bound.touched.items():
        array = resident.arrays.get(key)  # a tied head may not be there
        if array and touched.shape != (shape := bound.tensors[touched.role][touched.name].shape):
            problem = f"{touched.name} would grow from {list(shape)} to {list(touched.shape)}"
            raise LorabakeError("unsupported", f"{problem}. {_INTO_A_FILE}.")
        if array:
            _check_usable(resident, key, is_written=True)


def _check_ties(resident: Resident, bound: Bound) -> None:
    for tie in bound.layout.ties:
        embedding, head = (tie.role, tie.embedding), (tie.role, tie.head)
        if bound.core.breaks(tie):
            raise _cannot_untie(tie, bound)
        if embedding in bound.touched and head in resident.arrays and head not in resident.overlaps.aliases(embedding):
            problem = f"{tie.head} is tied to {tie.embedding}, but is a copy of it that would go stale"
            raise LorabakeError("unsupported", f"{problem}. Give one array under both names.")


def _check_scales(resident: Resident, plan: ModelPlan) -> None:
    """Refuses a weight whose scale cannot be read, or seems to have been left out. Each is looked at once."""
    unchecked = [name for name in plan.shard_of if (plan.role, name) not in resident.scales_checked]
    scales = Scales(plan.view)
    companions = scales.companions(plan.view.tensors[name] for name in unchecked)
    for name in unchecked:
        weight = plan.view.tensors[name]
        if scale := scales.tensor_for(weight):
            _check_usable(resident, (plan.role, scale.name), is_written=False)
        elif name not in companions:
            check_fp8_is_unscaled(weight)
        resident.scales_checked.add((plan.role, name))


def _meant_alike(key: TensorKey, bound: Bound) -> list[TensorKey]:
    """The head that is tied to this tensor, and the other copies of a parameter that a model stores several times."""
    role, name = key
    alike = {name}
    for component in bound.layout.components:
        for target in component.targets if component.role == role else ():
            if target.is_copied and name in target.tensors:
                alike.update(other for other in target.tensors if _changes_alike(key, (role, other), bound))
    heads = [tie.head for tie in bound.layout.ties if tie.role == role and tie.embedding in alike]
    return [(role, other) for other in (*alike, *heads)]


def _changes_alike(first: TensorKey, second: TensorKey, bound: Bound) -> bool:
    """Whether the same adapters change both, at the same strength. Rules go by name, so they can set them apart."""
    if second not in bound.touched or bound.touched[first].adapters != bound.touched[second].adapters:
        return False
    factors = filter(None, (rule_factor(adapter.request) for adapter in bound.adapters_of(*first)))
    return all(factor(first[1]) == factor(second[1]) for factor in factors)


def _cannot_untie(tie: Tie, bound: Bound) -> LorabakeError:
    changer = bound.adapters_of_tie(tie)[0].opened.name
    problem = f"{changer} makes {tie.embedding} differ from {tie.head}, and the model ties the two together"
    return LorabakeError("unsupported", f"{problem}. If it can run with a separate head, {_UNTIE}.")
