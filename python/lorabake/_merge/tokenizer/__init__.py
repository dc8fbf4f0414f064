"""The result's tokenizer. A fine-tune needs the tokens, chat template and end-of-text token that it was taught.

This file chooses whose tokenizer the result gets. `gguf` and `folder` compare it with the model's, and carry it over.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from lorabake._base.errors import LorabakeError, unworded
from lorabake._base.files import PathLike
from lorabake._base.remedies import Remedy, advise, prefixed
from lorabake._merge.bind import Bound
from lorabake._merge.tensors import ModelPlan
from lorabake._merge.tokenizer.differences import Differences
from lorabake._merge.tokenizer.folder import FolderResult
from lorabake._merge.tokenizer.gguf import GgufResult
from lorabake._models.gguf_tokenizer import TOKENS_KEY, GgufTokenizer
from lorabake._models.hub import locate
from lorabake._models.hub.models import tokenizer_files
from lorabake._models.tokenizer import CONFIG_FILE, DEFAULT_TEMPLATE, TEMPLATE_FILE, SavedTokenizer, read_template
from lorabake._models.view import MAIN_ROLE

_Result: TypeAlias = GgufResult | FolderResult


def plan_tokenizer(plan: ModelPlan, bound: Bound, source: PathLike | None, keeps_own: bool) -> None:
    """Gives the result the tokenizer in `source`, or else an adapter's where that differs, unless it `keeps_own`.

    A `source` that is a template's file settles only the template.
    """
    if plan.files is None:  # arrays have no tokenizer
        return
    path = None if source is None else locate(source, "tokenizer", tokenizer_files)
    template = read_template(path) if path and path.suffix.lower() == ".jinja" else None
    given = _given(path) if path and template is None else None
    if given and keeps_own:
        message = "The output cannot both keep the model's tokenizer and take another. Leave out one of the two."
        raise LorabakeError("invalid_argument", message)
    if plan.format == "gguf" and TOKENS_KEY in (own := GgufTokenizer(plan.files)).keys:
        result: _Result = GgufResult(plan, own)
    elif plan.format != "gguf" and plan.is_folder:
        result = FolderResult(plan, SavedTokenizer(plan.files.path))
    elif path is None:
        return
    elif plan.format == "gguf":
        raise LorabakeError("unsupported", f"{plan.view.label} has no tokenizer to change.")
    else:
        message = "A tokenizer can go into a GGUF or a model folder only: a lone safetensors file has none."
        raise LorabakeError("unsupported", message)
    if given:
        result.take(given, None)
    elif keeps_own or plan.role != MAIN_ROLE or not _take_from_adapters(plan, bound, result, template is None):
        result.keep(is_asked=keeps_own)
    if template is not None:
        result.set_templates({DEFAULT_TEMPLATE: template})


def _given(path: Path) -> SavedTokenizer:
    saved = SavedTokenizer(path if path.is_dir() else path.parent)
    saved.check_files()
    if not saved.templates and "eos" not in saved.special and not saved.has_any(["tokenizer.json", "tokenizer.model"]):
        message = f"{saved.folder} holds no tokenizer. Name a folder with {CONFIG_FILE} or {TEMPLATE_FILE}."
        raise LorabakeError("not_found", message)
    return saved


def _take_from_adapters(plan: ModelPlan, bound: Bound, result: _Result, with_template: bool) -> bool:
    """Whether an adapter has a tokenizer that differs and fits, which the result has then taken."""
    offers = _offers(plan, bound, result, with_template)
    if not offers:
        return False
    chosen = max(offers, key=lambda saved: (len(offers[saved].tokens), offers[saved].has_more_pieces))
    best = offers[chosen]
    for rival, other in offers.items():
        both = f"{chosen.folder} and {rival.folder}"
        if not other.tokens.items() <= best.tokens.items():
            problem = f"{both} have each added tokens of their own, and one tokenizer cannot have both"
            raise LorabakeError("unsupported", advise(problem, "merge them into separate copies of the model"))
        if other.template not in (None, best.template) or not other.special.items() <= best.special.items():
            kept = f"those of {chosen.folder}" if best.changes_vocabulary else "the model's"
            problem = f"{both} differ in their chat templates or special tokens, and the output has {kept}"
            plan.warnings.append(advise(problem, Remedy("tokenizer_from", "FOLDER")))
            if not best.changes_vocabulary:
                return False
    result.take(chosen, best)
    plan.provenance.setdefault(chosen.folder, {})["tokenizer"] = best.parts
    problem = f"The output has the tokenizer in {chosen.folder}, with {best.described}"
    plan.warnings.append(advise(problem, Remedy("keep_tokenizer")))
    return True


def _offers(
    plan: ModelPlan, bound: Bound, result: _Result, with_template: bool
) -> Mapping[SavedTokenizer, Differences]:
    """The adapters' tokenizers that differ from the model's. One that does not fit is a warning, if it can be."""
    offers = {}
    for folder in filter(None, dict.fromkeys(one.opened.folder for one in bound.adapters if one.request.strength > 0)):
        saved, has_new_rows = SavedTokenizer(folder), plan.is_grown and "vocabulary" in plan.provenance.get(folder, ())
        try:
            saved.check_files()
            differences = result.compare(saved, has_new_rows)
        except LorabakeError as error:
            if has_new_rows and plan.format == "gguf":
                raise
            plan.warnings.append(prefixed("The output keeps the model's tokenizer: ", unworded(error)))
            continue
        differences = differences if with_template else differences._replace(template=None)
        if differences.parts:
            offers[saved] = differences
    return offers
