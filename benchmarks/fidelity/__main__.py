"""Measure how much of an adapter's effect each route keeps; see docs/rounding.md."""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import transformers

from .cache import Cache
from .denoiser import DenoiserCell, denoiser_cells
from .inputs import Inputs
from .language import LanguageCell, language_cells
from .llama_cpp import LlamaCpp
from .report import Results, plot, table
from .texts import write_text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fidelity", description=__doc__)
    add = parser.add_argument
    add("--llama-bin", type=Path, required=True, help="folder of llama-quantize, llama-imatrix")
    add("--llama-source", type=Path, required=True, help="folder of convert_hf_to_gguf.py")
    add("--cache", type=Path, default=Path("build/fidelity"), help="models, adapters and scores")
    add("--training-text", type=Path, help="default: made from Python's own documentation")
    add("--held-out-text", type=Path, help="default: other paragraphs of it")
    add("--adapter", type=Path, help="a light PEFT adapter for SmolLM2; default: train one")
    add("--windows", type=int, default=4, help="windows of 256 tokens to score on")
    add("--seeds", type=int, default=3)
    add("--threads", type=int, default=torch.get_num_threads())
    add("--only", default="", help="regular expression for runs such as GPT-2-light-Q4_K-auto-0")
    add("--keep", type=Path, help="keep the merged models in this folder")
    add("--plot", type=Path, help="write the plot here, as SVG")
    return parser.parse_args()


def cells(args: argparse.Namespace, cache: Cache) -> Iterator[LanguageCell | DenoiserCell]:
    training = args.training_text or cache.path("train.txt", partial(write_text, held_out=False))
    held_out = args.held_out_text or cache.path("held-out.txt", partial(write_text, held_out=True))
    llama = LlamaCpp(args.llama_bin, args.llama_source, args.threads)
    yield from language_cells(Inputs(cache, llama, training, held_out, args.windows, args.adapter))
    yield from denoiser_cells(cache, llama)


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    cache = Cache(args.cache)
    scores = Cache(args.cache / f"scores-{args.windows}")
    results: Results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for cell in cells(args, cache):
            for route in cell.routes:
                for seed in range(args.seeds if route.is_random else 1):
                    run = "-".join([*cell.labels, route.name, str(seed)])
                    if not re.search(args.only, run):
                        continue
                    merged = args.keep / f"{run}.gguf" if args.keep else Path(scratch, "merged.gguf")
                    merged.parent.mkdir(parents=True, exist_ok=True)
                    figures = scores.figures(run, partial(cell.measure, route, seed, merged))
                    print(run, figures, file=sys.stderr)
                    for measure, value in figures.items():
                        row = results.setdefault((*cell.labels, measure), {})
                        row.setdefault(route, []).append(value)
    print(table(results))
    if args.plot:
        args.plot.write_text(plot(results), "utf-8")


if __name__ == "__main__":
    main()
