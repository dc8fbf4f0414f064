"""Effect kept: how much of what the adapters do to a model's predictions is in a merged file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lorabake._base.files import PathLike, os_errors, scratch_folder
from lorabake._base.reports import Effect, Stage
from lorabake._calibrate import child, stand_ins
from lorabake._calibrate.llama import ModelFile
from lorabake._calibrate.samples import Sample, TextFormat, Tokenizer, check_enough, count_tokens, take
from lorabake._calibrate.scoring import BYTES_PER_LOGIT, Score, Scoring
from lorabake._calibrate.texts import Corpus, read_corpus
from lorabake._merge.bind import Bound
from lorabake._merge.options import Options
from lorabake._models.files import OpenedModel
from lorabake._models.view import ModelView

SCORED_TOKENS = 3072

_NO_EFFECT = 1e-5  # a KL that rounding to F16 can explain


@dataclass(frozen=True)
class _Tokenizing:
    file: ModelFile
    text_format: TextFormat
    corpus: Corpus

    def __call__(self, advance: child.Advance) -> list[Sample]:
        return take(Tokenizer(self.file, self.text_format).samples(self.corpus), SCORED_TOKENS, scored_only=True)


def effect_on_text(
    text: PathLike,
    bases: Mapping[str, OpenedModel],
    bound: Bound,
    results: Mapping[str, OpenedModel],
    options: Options,
) -> Effect:
    """The effect on the start of a text file."""
    base, merged = (stand_ins.runnable(models, "Measuring on text") for models in (bases, results))
    with os_errors("run the model"), scratch_folder() as folder:
        corpus, file = read_corpus(text), stand_ins.file_of(merged, options)
        samples = child.call(_Tokenizing(file, stand_ins.text_format(merged.view, {}), corpus), file.label)
        check_enough(samples, corpus)
        needed = bytes_to_measure(base.view, sum(len(sample.scored) for sample in samples))
        stand_ins.check_space(folder.parent, needed, "Name a folder with more room in TMPDIR")
        return measure_effect(base, bound, merged, samples, corpus.path, folder, options)


def bytes_to_measure(view: ModelView, tokens: int) -> int:
    """The temporary space that `measure_effect` takes."""
    table = view.tensors.get("token_embd.weight")
    return stand_ins.stand_in_bytes(view, "F16") + tokens * (table.shape[0] if table else 0) * BYTES_PER_LOGIT


def measure_effect(
    base: OpenedModel,
    bound: Bound,
    merged: OpenedModel,
    samples: Sequence[Sample],
    text: Path | None,
    folder: Path,
    options: Options,
) -> Effect:
    """Runs the live adapter, the base and the merged model on `samples`, one after another, in `folder`."""
    options = replace(options, tokenizer_from=None, keep_tokenizer=True)  # the samples are tokens already
    resized = stand_ins.with_tables_of(merged, base, bound)  # since the base itself cannot read the new tokens
    plain = ((model, stand_ins.without_adapters(bound, model.view)) for model in (resized or base, merged))
    runs = [(base, bound), *plain]
    advance = token_progress(options, "measuring", len(runs) * count_tokens(samples))
    scores: list[Score] = []
    for model, adapters in runs:
        type_name = "F16" if model is resized else stand_ins.exact_type(model.view)
        with stand_ins.stand_in(model, adapters, type_name, folder, options) as file:
            job = Scoring(file, samples, folder / "live.logits", scores[0].vocabulary_size if scores else None)
            scores.append(child.call(job, file.label, advance))
    live, before, after = scores
    return Effect(
        kept=1 - after.kl / before.kl if before.kl > _NO_EFFECT else None,
        kl_base=before.kl,
        kl_merged=after.kl,
        agreement=after.agreement,
        perplexity_base=before.perplexity,
        perplexity_live=live.perplexity,
        perplexity_merged=after.perplexity,
        answers=sum(len(sample.answers or ()) for sample in samples),
        exact_base=before.exact_answers,
        exact_live=live.exact_answers,
        exact_merged=after.exact_answers,
        tokens=sum(len(sample.scored) for sample in samples),
        text=str(text) if text else None,
    )


def token_progress(options: Options, stage: Stage, total: int) -> child.Advance:
    report, done = options.progress_of(stage), 0

    def advance(tokens: int) -> None:
        nonlocal done
        done += tokens
        if report:
            report("", done, total)

    return advance
