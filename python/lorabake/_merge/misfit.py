"""What to tell the user about an adapter that does not fit its model: one cause, one count, one remedy."""

from collections.abc import Sequence

from lorabake import _core, _families
from lorabake._adapters import Key, ModelTargets, OpenedAdapter, ResolvedAdapter
from lorabake._base.adapter import Adapter
from lorabake._base.errors import LorabakeError
from lorabake._base.remedies import Message, Remedy, advise, prefixed
from lorabake._base.text import counted, sentence
from lorabake._families.diffusion import mixups
from lorabake._families.language.ties import VOCABULARY_SIZED
from lorabake._families.layout import DROPPED_ROLE, Layout
from lorabake._merge.layers import unreadable_layers
from lorabake._models.view import ModelView

_SIGNS_OF_ANOTHER_MODEL = ("unmatched_keys", "shape_mismatch")
_UNKNOWN_FAMILY = "The model's family is unknown, so its layers go only by their stored names"
_REMEDIES = {
    "unmatched_keys": "check that this is the model it was trained on",
    "shape_mismatch": "check that this is the model, and the size of it, that it was trained on",
    "incomplete_adapter": "save or download the adapter again",
}


def check_fit(
    request: Adapter,
    adapter: OpenedAdapter,
    resolved: ResolvedAdapter,
    binding: _core.Binding,
    layout: Layout,
    views: Sequence[ModelView],
    skip_unmatched: bool,
    sampled_from: int | None = None,
) -> None:
    """Refuses an adapter with keys that land nowhere, unless the user skips those and enough others land.

    `sampled_from` is the whole adapter's number of keys, if this is a sample of it.
    """
    unmatched = binding.unmatched
    applied = binding.applied_keys + len(resolved.new_tensors)
    if applied and not unmatched:
        return
    model = " and ".join(view.label for view in views)
    if not unmatched:
        raise _nothing_applies(request, adapter, binding, layout, model)
    first = min(unmatched, key=lambda entry: entry.code == "unmatched_keys")  # a known cause says more
    is_foreign = first.code in _SIGNS_OF_ANOTHER_MODEL and mixups.is_for_another_family(adapter.shapes, layout)
    # Sibling families share most of their modules, and the user may skip the rest. A few shared names are chance.
    can_skip = applied > (len(unmatched) if is_foreign else 0)
    if skip_unmatched and can_skip:
        return
    for name, refusal in (found for view in views for found in unreadable_layers(view).items()):
        if name in first.reason:  # binding sees only its stored type and shape
            raise refusal
    count = f"{len(unmatched):,} of its {counted(applied + len(unmatched), 'key')} cannot be merged"
    if sampled_from:
        count = f"none of a sample of its {counted(sampled_from, 'key')}, with some of each kind, can be merged"
    cause = sentence(f"{count}, first {first.key}: {first.reason}")
    advice = advise(cause)
    model_targets = ModelTargets(layout, views)
    if first.code == "shape_mismatch" and (vocabulary := _vocabulary_advice(first.key, adapter, model_targets)):
        advice = advise(prefixed(f"{cause} ", vocabulary))
    elif first.code in _SIGNS_OF_ANOTHER_MODEL and layout.mismatch_advice and not applied:
        advice = advise(prefixed(f"{cause} ", layout.mismatch_advice))
    elif first.code in _SIGNS_OF_ANOTHER_MODEL and not is_foreign and (note := mixups.misfit_note(first.key, layout)):
        advice = advise(f"{cause} {note}", "merge into the model that it was trained on")
    elif first.code in _REMEDIES:
        names_base = first.code in _SIGNS_OF_ANOTHER_MODEL and adapter.declared_base
        advice = advise(cause, _REMEDIES[first.code] + (f" (it names {adapter.declared_base})" if names_base else ""))
        if first.code == "unmatched_keys" and layout.is_generic:
            advice = advise(advice._replace(problem=f"{cause} {_UNKNOWN_FAMILY}"), Remedy("name_map"))
    if can_skip:
        advice = advise(advice, Remedy("skip_unmatched"))
    if not is_foreign and (applied or first.code != "unmatched_keys"):
        raise LorabakeError(first.code, prefixed(f"{adapter.path}: ", advice))
    family = _families.adapter_family(adapter.shapes)
    kind = f" ({family} adapter)" if family else ""
    problem = f"{adapter.path}{kind} does not fit {model} ({layout.family}): "
    raise LorabakeError("wrong_model", prefixed(problem, advice))


def left_out_warnings(adapter: OpenedAdapter, binding: _core.Binding, layout: Layout) -> list[Message]:
    """Of keys for a component that no model holds, and of unmatched keys that were skipped."""
    warnings: list[Message] = []
    for component, flag, count in binding.absent:
        problem = f"{adapter.name}: left out {counted(count, 'key')} for {component}, which no given file holds"
        warnings.append(advise(problem, _give_model(flag, layout)))
    return warnings + skipped_warnings(adapter, binding)


def skipped_warnings(adapter: OpenedAdapter, binding: _core.Binding) -> list[Message]:
    """Of unmatched keys that were skipped."""
    if not binding.unmatched:
        return []
    first, skipped = binding.unmatched[0], counted(len(binding.unmatched), "key")
    return [sentence(f"{adapter.name}: skipped {skipped}, first {first.key}: {first.reason}")]


def _vocabulary_advice(key: str, adapter: OpenedAdapter, model: ModelTargets) -> Message | None:
    """For a token table or head of the model's width, and of another length."""
    module = Key.parse(key).module.removesuffix(".weight")
    target = model.weight(module)
    if target is None or len(target.shape) != 2 or not VOCABULARY_SIZED.search(module):
        return None
    tokens, width = target.shape
    sizes = {size for name, shape in adapter.shapes.items() if name.startswith(f"{module}.") for size in shape}
    if width not in sizes or tokens in sizes:
        return None
    resized = "merge into a copy of the model that was saved after the same resize_token_embeddings()"
    is_whole = len(adapter.shapes.get(f"{module}.weight", ())) == 2
    if max(sizes - {width}, default=0) < tokens:
        if not is_whole:
            return advise("It was trained with a smaller vocabulary, and holds no whole table", resized)
        problem = "It was trained with a smaller vocabulary, and only rows that no token has can be cut, in a new file"
        return advise(problem, _REMEDIES["unmatched_keys"], resized)
    if target.grows or any(view.is_folder for view in model.views):
        return advise("It was trained with a larger vocabulary, and cannot fill all of the model's new rows", resized)
    if is_whole:
        problem = "It was trained with a larger vocabulary, and only a model's folder can grow"
        return advise(f"{problem}, or a GGUF file with a BPE or SentencePiece tokenizer", Remedy("grow_folder"))
    return advise("It was trained with a larger vocabulary, and holds no whole table", resized)


def _nothing_applies(
    request: Adapter, adapter: OpenedAdapter, binding: _core.Binding, layout: Layout, model: str
) -> LorabakeError:
    if binding.absent:
        component, flag, _ = binding.absent[0]
        problem = f"{adapter.path} changes only {component}, which {model} does not hold"
        return LorabakeError("wrong_model", advise(problem, _give_model(flag, layout)))
    if binding.excluded_keys:
        problem = f"{adapter.path} has nothing for the role {request.role!r}, to which it is confined"
        return LorabakeError("wrong_model", f"{problem}. Name another role, or none.")
    return LorabakeError("invalid_file", f"{adapter.path} holds nothing that changes a model's weights.")


def _give_model(absent_flag: str, layout: Layout) -> Remedy | str:
    """How to supply the component that the layout marks with this flag."""
    role = next(component.role for component in layout.components if component.absent_flag == absent_flag)
    if role == DROPPED_ROLE:
        return "conversion to GGUF drops that part, so only the model's safetensors folder can take it"
    return Remedy("give_model", role)
