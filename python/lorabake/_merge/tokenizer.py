"""The result's tokenizer. A fine-tune often teaches a chat template or an end-of-text token, and needs them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, check_inside
from lorabake._base.json_files import read_json, read_text
from lorabake._base.remedies import Remedy, advise
from lorabake._base.text import quoted
from lorabake._core import diagnose_bad_download
from lorabake._merge.bind import Bound
from lorabake._merge.tensors import ModelPlan
from lorabake._models.files import OpenedModel
from lorabake._models.hub import locate
from lorabake._models.hub.models import tokenizer_files
from lorabake._models.view import MAIN_ROLE

MAX_VOCABULARY_BYTES = 96 * 2**20  # of all of a tokenizer's files
MAX_VOCABULARY_VALUES = 2_500_000  # in tokenizer.json, where a token takes one to three, and a merge three
MAX_TEMPLATE_BYTES = 2**20
MAX_TEMPLATES = 32

_TEMPLATE_NAME = re.compile(r"\w[\w .+-]{0,49}")  # it becomes a file's
_DEFAULT = "default"
_TEMPLATE_FILE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates"
_CONFIG_FILE = "tokenizer_config.json"
_VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt"),
)
_SETTINGS_FILES = (_CONFIG_FILE, "special_tokens_map.json", "added_tokens.json")

_GGUF_TEMPLATE = "tokenizer.chat_template"
_GGUF_TOKENS = "tokenizer.ggml.tokens"
_GGUF_END = "tokenizer.ggml.eos_token_id"


@dataclass(frozen=True)
class ChatFormat:
    templates: Mapping[str, str]  # by name
    end_token: str | None


def plan_tokenizer(plan: ModelPlan, bound: Bound, source: PathLike | None) -> None:
    """Gives the result the tokenizer in `source`, or without one, that of an adapter that has added tokens.

    Otherwise it warns where an adapter's differs from the model's.
    """
    if plan.files is None:  # arrays have no tokenizer
        return
    if source is None and plan.role == MAIN_ROLE and plan.is_folder and plan.format != "gguf":
        source = _extended_tokenizer(plan, plan.files.path, bound)
    if source is None:
        if plan.role == MAIN_ROLE:
            _warn_of_differences(plan, plan.files, bound)
        return
    path = locate(source, "tokenizer", tokenizer_files)
    is_template = path.suffix.lower() == ".jinja"
    folder = path if path.is_dir() else path.parent
    if not is_template:
        _check_files(folder)
    chat = ChatFormat({_DEFAULT: _read_text(path)}, None) if is_template else _read_folder(folder)
    if not chat.templates and not chat.end_token and not (folder / "tokenizer.json").is_file():
        message = f"{folder} holds no tokenizer. Name a folder with {_CONFIG_FILE} or {_TEMPLATE_FILE}."
        raise LorabakeError("not_found", message)
    if plan.format == "gguf":
        _carry_into_gguf(plan, plan.files, chat, None if is_template else folder)
    elif plan.is_folder:
        _carry_into_folder(plan, plan.files.path, chat, None if is_template else folder)
    else:
        message = "A tokenizer can go into a GGUF or a model folder only: a lone safetensors file has none."
        raise LorabakeError("unsupported", message)


def _extended_tokenizer(plan: ModelPlan, own: Path, bound: Bound) -> Path | None:
    """The folder of the adapter whose tokenizer has tokens that the model has rows for, and its tokenizer lacks."""
    folders = dict.fromkeys(adapter.opened.path for adapter in bound.adapters if adapter.request.strength)
    try:
        extended = {folder: _added_tokens(folder) for folder in folders if _extends(folder, own, _is_grown(plan))}
        known = _added_tokens(own) if extended else {}
    except LorabakeError:  # `_warn_of_differences` tells of it
        return None
    if not extended:
        return None
    folder = max(extended, key=lambda each: len(extended[each]))
    tokens = extended[folder]
    if rival := next((other for other in extended if not extended[other].items() <= tokens.items()), None):
        problem = f"{folder} and {rival} have each added tokens of their own, and one tokenizer cannot have both"
        raise LorabakeError("unsupported", f"{problem}. Merge them into separate copies of the model.")
    size = _vocabulary_size(plan)
    has_rows = size is None or max(tokens.values(), default=0) < size
    if not has_rows or not (_is_grown(plan) or set(known.values()) <= set(tokens.values())):
        problem = f"{folder} has added tokens that the model has no place for, so the output keeps its tokenizer"
        plan.warnings.append(advise(problem, "check that this is the model it was trained on"))
        return None
    plan.warnings.append(f"The output has the tokenizer in {folder}, with the tokens that were added for that adapter.")
    return folder


def _extends(folder: Path, own: Path, is_grown: bool) -> bool:
    """Whether `folder` has a sound tokenizer with tokens that the one in `own` lacks."""
    if not _has_tokenizer(folder) or not (is_grown or _has_tokenizer(own)):
        return False
    _check_files(folder)
    _read_folder(folder)
    # The configs' lists come first, since tokenizer.json is slow to read.
    tokens = (_config_tokens(folder) or _added_tokens(folder)).items()
    if not (tokens <= _config_tokens(own).items() or tokens <= _added_tokens(own).items()):
        return True
    # A SentencePiece model does not mark the pieces that were added to it.
    models = (name for name in _VOCABULARY_FILES if name.endswith(".model") and (folder / name).is_file())
    return is_grown and any(_size_of(folder / name) > _size_of(own / name) for name in models)


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (*_VOCABULARY_FILES, *_SETTINGS_FILES))


def _is_grown(plan: ModelPlan) -> bool:
    return any(tensor.shape[:1] > tensor.source.shape[:1] for tensor in plan.tensors.values() if tensor.is_touched)


def _vocabulary_size(plan: ModelPlan) -> int | None:
    size = next((section["vocab_size"] for section in plan.config_sections() if "vocab_size" in section), None)
    return size if isinstance(size, int) else None


def _check_files(folder: Path) -> None:
    """Refuses a tokenizer that is too large, or whose files link to others outside its folder."""
    names = (*_VOCABULARY_FILES, *_SETTINGS_FILES, _TEMPLATE_FILE, "chat_template.json")
    paths = [*(folder / name for name in names if (folder / name).is_file()), *_template_files(folder)]
    for path in paths:
        check_inside(path, folder)
    if sum(path.stat().st_size for path in paths) > MAX_VOCABULARY_BYTES:
        message = f"The tokenizer in {folder} is over the limit of {MAX_VOCABULARY_BYTES:,} bytes."
        raise LorabakeError("invalid_config", message)


def _warn_of_differences(plan: ModelPlan, model: OpenedModel, bound: Bound) -> None:
    if _is_grown(plan) and not plan.is_converted:
        problem = "The vocabulary has grown, so the output needs the new tokenizer"
        plan.warnings.append(advise(problem, Remedy("tokenizer_from", "FOLDER")))
    if not plan.is_folder and _GGUF_TOKENS not in _gguf_keys(model):
        return
    for folder in dict.fromkeys(adapter.opened.path for adapter in bound.adapters if adapter.opened.path.is_dir()):
        try:
            differences = _differences(_read_folder(folder), model)
        except LorabakeError as error:  # the merge does not depend on these files
            plan.warnings.append(f"The tokenizers could not be compared: {error}")
            continue
        if differences:
            problem = f"{folder} has {' and '.join(differences)}, with which the adapter may have been trained"
            plan.warnings.append(advise(problem, Remedy("tokenizer_from", str(folder))))


def _differences(adapter: ChatFormat, base: OpenedModel) -> list[str]:
    if not adapter.templates and not adapter.end_token:
        return []
    model = _read_gguf(base) if base.view.format == "gguf" else _read_folder(base.path)
    differences = []
    if (template := adapter.templates.get(_DEFAULT)) and template.strip() != model.templates.get(_DEFAULT, "").strip():
        differences.append(
            "another chat template than the model" if model.templates else "a chat template, unlike the model"
        )
    if adapter.end_token and model.end_token and adapter.end_token != model.end_token:
        differences.append(f"the end-of-text token {adapter.end_token}, where the model has {model.end_token}")
    return differences


def _read_folder(folder: Path) -> ChatFormat:
    """Later sources win, as in transformers."""
    config = _optional_json(folder / _CONFIG_FILE)
    templates: dict[str, str] = {}
    for given in (_optional_json(folder / "chat_template.json").get("chat_template"), config.get("chat_template")):
        entries = given if isinstance(given, list) else [{"name": _DEFAULT, "template": given}]
        named = ((entry.get("name"), entry.get("template")) for entry in entries if isinstance(entry, dict))
        templates |= {name: text for name, text in named if isinstance(name, str) and isinstance(text, str)}
    if (folder / _TEMPLATE_FILE).is_file():
        templates[_DEFAULT] = _read_text(folder / _TEMPLATE_FILE)
    template_files = _template_files(folder)
    if len(templates) + len(template_files) > MAX_TEMPLATES:
        raise LorabakeError("invalid_config", f"{folder} is over the limit of {MAX_TEMPLATES} chat templates.")
    templates |= {path.stem: _read_text(path) for path in template_files}
    for name in templates:
        if not _TEMPLATE_NAME.fullmatch(name):
            raise LorabakeError("invalid_config", f"{folder} has a chat template with the odd name {quoted(name)}.")
    end = config.get("eos_token") or _optional_json(folder / "special_tokens_map.json").get("eos_token")
    end = end.get("content") if isinstance(end, dict) else end
    return ChatFormat(templates, end if isinstance(end, str) else None)


def _template_files(folder: Path) -> list[Path]:
    return sorted(path for path in (folder / _NAMED_TEMPLATES).glob("*.jinja") if path.is_file())


def _read_gguf(model: OpenedModel) -> ChatFormat:
    metadata, tokens = model.view.metadata, _gguf_tokens(model)
    template, end = metadata.get(_GGUF_TEMPLATE), metadata.get(_GGUF_END)
    end_token = tokens[end] if isinstance(end, int) and 0 <= end < len(tokens) else None
    return ChatFormat({_DEFAULT: template} if isinstance(template, str) else {}, end_token)


def _carry_into_gguf(plan: ModelPlan, model: OpenedModel, chat: ChatFormat, folder: Path | None) -> None:
    tokens = _gguf_tokens(model)
    label = plan.view.label
    if not tokens:
        raise LorabakeError("unsupported", f"{label} has no tokenizer to change.")
    remedy = "Merge into the safetensors model with that tokenizer, and convert the result"
    for token, index in _added_tokens(folder).items():
        # The converter writes SentencePiece's mark for a space as a space, in added tokens.
        if index >= len(tokens) or str(tokens[index]).replace("▁", " ") != token.replace("▁", " "):
            raise LorabakeError(
                "unsupported", f"{folder} has the token {token} as {index}; {label} does not. {remedy}."
            )
    if chat.end_token:
        if chat.end_token not in tokens:
            raise LorabakeError("unsupported", f"{label} has no token {chat.end_token} to end text with. {remedy}.")
        plan.metadata[_GGUF_END] = tokens.index(chat.end_token)
    if chat.templates:
        plan.metadata |= {key: None for key in _gguf_keys(model) if key.startswith(_GGUF_TEMPLATE)}
        named = {"".join(c if c.isalnum() else "_" for c in name): text for name, text in chat.templates.items()}
        plan.metadata[_GGUF_TEMPLATE] = named.pop(_DEFAULT, None)
        plan.metadata |= {f"{_GGUF_TEMPLATE}.{name}": text for name, text in named.items()}
        plan.metadata[f"{_GGUF_TEMPLATE}s"] = list(named) or None


def _carry_into_folder(plan: ModelPlan, own: Path, chat: ChatFormat, folder: Path | None) -> None:
    added = _added_tokens(folder)
    if folder:
        # A tokenizer's files belong together: none of the old one may stay beside a whole new one.
        is_whole = any((folder / name).is_file() for name in _VOCABULARY_FILES)
        for name in (*_VOCABULARY_FILES, *_SETTINGS_FILES):
            if (folder / name).is_file() or is_whole:
                plan.side_files[name] = (folder / name).read_bytes() if (folder / name).is_file() else None
    plan.side_files |= {f"{_NAMED_TEMPLATES}/{path.name}": None for path in _template_files(own)}
    for name, text in (chat.templates or _read_folder(own).templates).items():
        file = _TEMPLATE_FILE if name == _DEFAULT else f"{_NAMED_TEMPLATES}/{name}.jinja"
        plan.side_files[file] = text.encode(errors="replace")
    if _DEFAULT in chat.templates and (own / "chat_template.json").is_file():
        plan.side_files["chat_template.json"] = {"chat_template": chat.templates[_DEFAULT]}
    size = _vocabulary_size(plan)
    if size is not None and max(added.values(), default=0) >= size:
        plan.warnings.append(f"{folder} has tokens up to {max(added.values()):,}, and the model only {size:,} rows.")
    if chat.end_token and (end := (_added_tokens(own) | added).get(chat.end_token)) is not None:
        _stop_at(plan, own, end)


def _stop_at(plan: ModelPlan, own: Path, token: int) -> None:
    """Makes `generate` stop at the token. It reads the generation config, or else the config; not the tokenizer."""
    generation = _optional_json(own / "generation_config.json")
    settings = generation or plan.config
    known = settings.get("eos_token_id")
    ends = known if isinstance(known, list) else [] if known is None else [known]
    if token not in ends:
        settings["eos_token_id"] = [token, *ends] if generation and ends else token
        if generation:
            plan.side_files["generation_config.json"] = generation


def _added_tokens(folder: Path | None) -> dict[str, int]:
    if folder is None:
        return {}
    path = folder / "tokenizer.json"
    listed = _optional_json(folder / "added_tokens.json")  # all that a slow tokenizer may have
    tokens = _by_content({"content": content, "id": index} for content, index in listed.items())
    if path.is_file():
        whole = read_json(path, MAX_VOCABULARY_BYTES, MAX_VOCABULARY_VALUES, max_unicode_bytes=MAX_VOCABULARY_BYTES)
        tokens = _by_content(added if isinstance(added := whole.get("added_tokens"), list) else [])
    return tokens | _config_tokens(folder)


def _config_tokens(folder: Path) -> dict[str, int]:
    by_id = _optional_json(folder / _CONFIG_FILE).get("added_tokens_decoder")
    entries = by_id.items() if isinstance(by_id, dict) else ()
    return _by_content(entry | {"id": index} for index, entry in entries if isinstance(entry, dict))


def _by_content(entries: Iterable[Any]) -> dict[str, int]:
    pairs = ((entry.get("content"), str(entry.get("id"))) for entry in entries if isinstance(entry, dict))
    return {str(content): int(index) for content, index in pairs if index.isdecimal() and len(index) < 10}


def _gguf_keys(model: OpenedModel) -> list[str]:
    return [key for key, _, _ in model.shards[0].header.records]


def _gguf_tokens(model: OpenedModel) -> list[str]:
    tokens = model.shards[0].header.read_value(_GGUF_TOKENS) if _GGUF_TOKENS in _gguf_keys(model) else None
    return tokens if isinstance(tokens, list) else []


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _read_text(path: Path) -> str:
    text = read_text(path, MAX_TEMPLATE_BYTES)
    if text.startswith("version ") and (problem := diagnose_bad_download(text.encode())):
        raise LorabakeError("invalid_config", f"{path} {problem}.")
    return text
