"""The parts of a summary that several commands share."""

from collections.abc import Mapping, Sequence

from lorabake._base.reports import AdapterReport, Effect, TensorReport, UnmatchedKey
from lorabake._base.terminal import Style, Styled, Terminal, Text, percentage
from lorabake._base.text import counted

_VERDICT_STYLES: Mapping[str | None, Style] = {"present": "green", "lost": "red", "doubled": "red"}
_EXAMPLES = 3


def headings(*titles: str) -> list[Text]:
    return [Styled(title, "dim") for title in titles]


def type_change(before: str | None, after: str) -> str:
    if before is None:
        return f"new {after}"
    return after if before == after else f"{before} to {after}"


def adapter_rows(adapter: AdapterReport) -> list[list[Text]]:
    what = f"{', '.join(adapter.algorithms)} on {counted(adapter.tensors, 'tensor')}".removeprefix(" on ")
    rows: list[list[Text]] = [[Styled("adapter", "dim"), f"{adapter.name} at strength {adapter.strength:g} ({what})"]]
    if adapter.trainer:
        rows.append([Styled("  made by", "dim"), adapter.trainer])
    if adapter.declared_base:
        rows.append([Styled("  made for", "dim"), adapter.declared_base])
    if adapter.scale_source:
        rows.append([Styled("  scale", "dim"), adapter.scale_source])
    if adapter.kept is not None:
        remark = "" if adapter.verdict in ("present", None) else f": {adapter.verdict}"
        kept = Styled(
            f"{percentage(adapter.kept)} of its change to the weights{remark}",
            _VERDICT_STYLES.get(adapter.verdict, "yellow"),
        )
        rows.append([Styled("  kept", "dim"), kept])
    return rows


def effect_rows(effect: Effect | None) -> list[list[Text]]:
    if effect is None:
        return []
    text = f"{counted(effect.tokens, 'token')} of {effect.text or 'its own text'}"
    kept = "none to keep" if effect.kept is None else f"{percentage(effect.kept, 1)} kept"
    three = "{} merged, {} live, {} base".format
    perplexities = (effect.perplexity_merged, effect.perplexity_live, effect.perplexity_base)
    rows = {
        "effect": f"{kept}, on {text}",
        "  KL": f"{effect.kl_merged:.4f} merged, {effect.kl_base:.4f} base, from the live adapter",
        "  top token": f"{percentage(effect.agreement, 1)} as with the live adapter",
        "  perplexity": three(*(f"{value:,.2f}" for value in perplexities)),
    }
    if effect.answers:
        exact = three(effect.exact_merged, effect.exact_live, effect.exact_base)
        rows["  answers"] = f"of {effect.answers:,}, word for word: {exact}"
    return [[Styled(label, "dim"), value] for label, value in rows.items()]


def show_tensors(tensors: Sequence[TensorReport], out: Terminal) -> None:
    has_many_files = len({tensor.file for tensor in tensors}) > 1
    rows = [headings("tensor", "type", "kept", "noise")]
    for tensor in tensors:
        name = f"{tensor.file}: {tensor.name}" if has_many_files else tensor.name
        types = type_change(tensor.type_in, tensor.type_out)
        rows.append([name, types, percentage(tensor.kept), percentage(tensor.noise, 2)])
    out.table(rows, align="<<>>")
    out.line()


def show_unmatched(unmatched: Sequence[UnmatchedKey], out: Terminal, verbose: bool) -> None:
    show_list("key", "without a place in the model", [f"{key.key}: {key.reason}" for key in unmatched], out, verbose)


def show_list(noun: str, description: str, items: Sequence[str], out: Terminal, verbose: bool) -> None:
    """A count with a few examples, or with all of them if `verbose`."""
    if not items:
        return
    out.line("  ", Styled(f"{counted(len(items), noun)} {description}:", "yellow"))
    shown = items if verbose else items[:_EXAMPLES]
    for item in shown:
        out.line("    ", item)
    if len(shown) < len(items):
        out.line("    ", Styled(f"and {len(items) - len(shown):,} more; -v lists all", "dim"))


def show_written(path: object, details: str, out: Terminal) -> None:
    out.line(Styled("Wrote ", "green"), Styled(str(path), "bold"), f" {details}")
