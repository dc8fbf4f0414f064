"""What an Ollama model has besides its weights: the base's settings, with a template that suits the merged model."""

from typing import Any

from lorabake._base.json_files import MAX_BYTES, json_or_none, read_json, read_text
from lorabake._base.text import listed
from lorabake._merge.tensors import ArrayEdit, ModelPlan
from lorabake._models.gguf_tokenizer import BPE, SPECIAL_KEYS, TEMPLATE_KEY, TOKENS_KEY, GgufTokenizer
from lorabake._models.ollama import StoredModel
from lorabake._output.ollama.template import Frame, find_frame

_TEXT_LAYERS = {"prompt": "template", "template": "template", "system": "system"}  # and their fields in a request
_KNOWN_LAYERS = {"model", "projector", "params", "messages", "license", *_TEXT_LAYERS}
_CHAT_FIELDS = ("template", "renderer", "parser")  # the last two name code that is built into Ollama


def plan_settings(plan: ModelPlan) -> dict[str, Any]:
    """The fields of the request that creates the model. Adds to the plan's warnings."""
    assert plan.files
    stored, own = plan.files.ollama, GgufTokenizer(plan.files)
    fields = _base_fields(stored) if stored else {}
    if stored and (others := stored.layers.keys() - _KNOWN_LAYERS):
        plan.warnings.append(f"The output leaves out these layers of {plan.view.label}: {listed(others)}.")
    template = plan.metadata.get(TEMPLATE_KEY, own.template)
    has_own_format = bool(fields.keys() & _CHAT_FIELDS)
    if not isinstance(template, str) or (has_own_format and template == own.template):
        return fields
    frame = _frame(plan, own, template)
    if frame is None:
        kept = f"the template of {plan.view.label}" if has_own_format else "a template of its own choice"
        problem = f"The chat template has no equal among Ollama's that lorabake can write, so Ollama uses {kept}"
        plan.warnings.append(
            f"{problem}. If the answers are poor, set TEMPLATE in a Modelfile that is FROM this model."
        )
    elif has_own_format and _is_same_format(plan, own, frame, fields):
        plan.warnings.append(f"Ollama keeps the template of {plan.view.label}, which marks turns as the new one does.")
    else:
        fields = {name: value for name, value in fields.items() if name not in _CHAT_FIELDS}
        fields["template"] = frame.go_template()
        fields["parameters"] = {**fields.get("parameters", {}), "stop": frame.stop}
        note = (
            "Ollama's template and stop words are made from the chat template, for dialogues without tools or thinking."
        )
        plan.warnings.append(note if frame.around_system else f"{note} A system prompt goes before the first question.")
    return fields


def _base_fields(stored: StoredModel) -> dict[str, Any]:
    fields: dict[str, Any] = {name: stored.config.get(name) for name in ("renderer", "parser", "requires")}
    fields["license"] = [read_text(path, MAX_BYTES) for path in stored.layers.get("license", ())]
    for kind, paths in stored.layers.items():
        if kind in _TEXT_LAYERS:
            fields[_TEXT_LAYERS[kind]] = read_text(paths[-1], MAX_BYTES)
        elif kind == "params":
            fields["parameters"] = read_json(paths[-1])
        elif kind == "messages":
            fields["messages"] = json_or_none(read_text(paths[-1], MAX_BYTES))
    return {name: value for name, value in fields.items() if value}


def _frame(plan: ModelPlan, own: GgufTokenizer, template: str) -> Frame | None:
    metadata: dict[str, Any] = {**plan.view.metadata, **plan.metadata}
    ids, new = [metadata.get(SPECIAL_KEYS[role], -1) for role in ("bos", "eos")], _new_tokens(plan)
    first, last = ((new.get(index) if isinstance(index, int) else None) or own.text(index) or "" for index in ids)
    by_default = own.kind != BPE or str(metadata.get("tokenizer.ggml.pre")).startswith(("llama", "tekken"))
    return find_frame(template, first, last, bool(metadata.get("tokenizer.ggml.add_bos_token", by_default)))


def _new_tokens(plan: ModelPlan) -> dict[int, str]:
    return dict(edit.values) if isinstance(edit := plan.metadata.get(TOKENS_KEY), ArrayEdit) else {}


def _is_same_format(plan: ModelPlan, own: GgufTokenizer, frame: Frame, fields: dict[str, Any]) -> bool:
    """Whether the base's own template will do. It may know tools and thinking, which a frame does not.

    Files of Ollama's own converter often have no Jinja template to compare with, and then the tags must tell.
    """
    if own.template:
        return frame == _frame(plan, own, own.template)
    if not frame.tags or frame.tags & set(_new_tokens(plan).values()):
        return False
    return "renderer" in fields or all(tag in fields.get("template", "") for tag in frame.tags)
