"""Switches adapters in a live transformers model, and shows what it answers with each and with none.

python examples/live_pytorch.py MODEL ADAPTER[:STRENGTH]... --prompt "Once upon a time"
"""

import argparse
from collections.abc import Iterator, Sequence

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import lorabake


def with_each(model: PreTrainedModel, adapters: Sequence[lorabake.Adapter]) -> Iterator[str]:
    """Puts one adapter after the other into the model's own parameters, and then the base back."""
    # With `keep_vars`, the handle sees the parameters themselves, and notices if they are moved.
    with lorabake.Switcher(model.state_dict(keep_vars=True), config=model.config) as switcher:
        yield "base"
        for adapter in adapters:
            report = switcher.set([adapter])
            yield f"{report.adapters[0].name} × {adapter.strength:g}, switched in {1000 * report.seconds:.0f} ms"
    yield "base again"


def parse_adapter(text: str) -> lorabake.Adapter:
    source, _, strength = text.rpartition(":")
    try:
        return lorabake.Adapter(source, float(strength))
    except ValueError:
        return lorabake.Adapter(text)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a transformers folder or hub id")
    parser.add_argument("adapters", nargs="+", type=parse_adapter, metavar="ADAPTER[:STRENGTH]")
    parser.add_argument("--prompt", default="Once upon a time")
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt")
    for label in with_each(model, options.adapters):
        with torch.inference_mode():
            tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)
        print(f"{label}: {tokenizer.decode(tokens[0], skip_special_tokens=True)!r}")


if __name__ == "__main__":
    main()
