"""The flags and the help of each command. What the flags mean is left to `_inputs` and the commands' own modules."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from lorabake._base.errors import LorabakeError

# Each role of a model, with its flags and their help.
MODEL_FLAGS = {
    "model": (["-m", "--model"], "a GGUF (its first part, if split), safetensors file, folder or hub id"),
    "diffusion_model": (["--diffusion-model"], "a denoiser in a file of its own"),
    "high_noise_diffusion_model": (["--high-noise-diffusion-model"], "Wan 2.2's high-noise denoiser"),
    "clip_l": (["--clip_l", "--clip-l"], "the CLIP-L text encoder"),
    "clip_g": (["--clip_g", "--clip-g"], "the CLIP-G text encoder"),
    "t5xxl": (["--t5xxl"], "the T5 text encoder"),
    "llm": (["--llm"], "a language model that serves as text encoder"),
    "mmproj": (["--mmproj", "--llm_vision"], "a language model's multimodal projector"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LorabakeError("invalid_argument", f"{message} (see '{self.prog} --help')")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=32)


class _Once(argparse.Action):
    """argparse would keep the last of two values and drop the first in silence."""

    def __call__(self, parser: argparse.ArgumentParser, options: Any, value: Any, flag: str | None = None) -> None:
        if getattr(options, self.dest) is not None:
            parser.error(f"{flag} is given twice")
        setattr(options, self.dest, value)


class _InOrder(argparse.Action):
    """Collects (flag, value), since adapters apply in order and a rule belongs to the adapter before it."""

    def __call__(self, parser: argparse.ArgumentParser, options: Any, value: Any, flag: str | None = None) -> None:
        options.adapter_flags = [*getattr(options, "adapter_flags", ()), (self.dest, value)]


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, options: Any, value: Any, flag: str | None = None) -> None:
        from lorabake import __version__

        print(f"lorabake {__version__}")
        parser.exit()


class _ListBackends(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, options: Any, value: Any, flag: str | None = None) -> None:
        from lorabake._cli.backends import backend_lines

        print(*backend_lines(), sep="\n")
        parser.exit()


def _add_models(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("models").add_argument
    for role, (flags, description) in MODEL_FLAGS.items():
        add(*flags, dest=role, action=_Once, metavar="PATH", help=description)
    add("--name-map", action=_Once, metavar="FILE", help="describes a model that lorabake does not know")


def _add_adapters(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("adapters, applied in the order given").add_argument
    add("--lora", action=_InOrder, metavar="PATH", help="a file, folder or hub id; or several: A,B")
    add(
        "--lora-scaled",
        action=_InOrder,
        nargs="+",
        metavar=("PATH:S", "S"),
        help="at strength S: PATH:S,PATH:S or PATH S",
    )
    add("-p", "--prompt", action=_InOrder, metavar="TEXT", help="the <lora:NAME:S> tags of a prompt")
    add("--lora-model-dir", action=_Once, metavar="DIR", help="where those names are found (default: here)")
    add("--strength", action=_Once, metavar="S", help="multiplies every adapter's strength")
    add(
        "--rules",
        action=_InOrder,
        metavar="REGEX=F,...",
        help="multiply the strength by F in tensors whose name matches; 0 leaves them out. "
        "For the adapter before it, or for all if it comes first",
    )
    add("--role", action=_InOrder, metavar="ROLE", help="confine that adapter (or all) to one model, such as t5xxl")
    add("--skip-unmatched", action="store_true", help="use what fits, and skip keys that do not")


def _add_output(parser: argparse.ArgumentParser, description: str) -> Callable[..., object]:
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", action=_Once, metavar="PATH", help=description)
    add("--force", dest="overwrite", action="store_true", help="replace an existing output")
    return add


def _add_computing(parser: argparse.ArgumentParser) -> Callable[..., object]:
    add = parser.add_argument_group("computing").add_argument
    add("-t", "--threads", type=int, metavar="N", help="default: all cores")
    return add


def _add_merge(parser: argparse.ArgumentParser) -> None:
    _add_models(parser)
    _add_adapters(parser)
    add = _add_output(parser, "a file, ollama:NAME, or a folder for several models (default: named after the inputs)")
    add("--dry-run", action="store_true", help="check everything and write nothing")
    add("--type", action=_Once, help="convert the model to this type or mix, such as bf16, q4_K or Q4_K_M")
    add("--merged-type", action=_Once, metavar="TYPE", help="convert only the tensors that are adapted")
    add("--tensor-type-rules", action=_Once, metavar="REGEX=TYPE,...", help="types by tensor name; overrides --type")
    add("--imatrix", "--imat-in", action=_Once, metavar="FILE", help="an importance matrix from llama-imatrix")
    add(
        "--calibrate",
        action=_Once,
        metavar="FILE",
        help="run the model on this text, or on its own with 'auto', to keep more of the adapter",
    )
    add(
        "--calibrate-tokens",
        type=int,
        metavar="N",
        help="how much text to run (default: 8192); both need lorabake[calibrate]",
    )
    add(
        "--rounding",
        choices=["auto", "nearest", "stochastic"],
        default="auto",
        metavar="MODE",
        help="auto (default), stochastic, or nearest, which loses small changes",
    )
    add(
        "--tokenizer-from", action=_Once, metavar="DIR", help="take tokens and chat template from here, not the adapter"
    )
    add("--keep-tokenizer", action="store_true", help="take nothing from an adapter's tokenizer")
    add = _add_computing(parser)
    add("--backend", default="auto", metavar="NAME", help="where to compute (default: auto)")
    add("--list-backends", action=_ListBackends, nargs=0, help="show the backends and their devices")


def _add_verify(parser: argparse.ArgumentParser) -> None:
    _add_models(parser)
    _add_adapters(parser)
    parser.add_argument(
        "-o", "--merged", action=_Once, required=True, metavar="PATH", help="the merged file or folder; it is only read"
    )
    parser.add_argument(
        "--text", action=_Once, metavar="FILE", help="also run the model on this text; needs lorabake[calibrate]"
    )
    _add_computing(parser)


def _add_inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="an adapter or a model: a file, folder or hub id")
    parser.add_argument("--plot", metavar="PNG", help="also draw the chart into this file; needs lorabake[plot]")
    parser.add_argument("--force", dest="overwrite", action="store_true", help="replace an existing picture")
    _add_models(parser)


def _add_convert(parser: argparse.ArgumentParser) -> None:
    _add_models(parser)
    _add_adapters(parser)
    add = _add_output(parser, "X.gguf or X.safetensors (default: ADAPTER-lora.gguf)")
    add("--type", type=str.upper, choices=["F32", "F16", "BF16"], help="of the factors in a GGUF (default: F32)")


def _add_layout(parser: argparse.ArgumentParser) -> None:
    _add_models(parser)
    _add_output(parser, "default: MODEL.layout.json")


def _add_messages(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("messages")
    for_programs = group.add_mutually_exclusive_group().add_argument
    for_programs("--json", action="store_true", help="print the report, or the error, as JSON")
    for_programs("--events", action="store_true", help="print progress, warnings, errors and the report as JSON lines")
    for_people = group.add_mutually_exclusive_group().add_argument
    for_people("-q", "--quiet", action="store_true", help="print only warnings and errors")
    for_people("-v", "--verbose", action="store_true", help="also list every tensor or key")
    group.add_argument("-h", "--help", action="help", help="show this help")
    group.add_argument("--version", action=_Version, nargs=0, help="show the version")


class _Command(NamedTuple):
    add_flags: Callable[[argparse.ArgumentParser], None]
    usage: str
    description: str


_COMMANDS = {
    "merge": _Command(
        _add_merge,
        "-m MODEL --lora ADAPTER [-o OUTPUT] [options]\n       lorabake {inspect,verify,convert,layout} ...",
        """Merge LoRA-family adapters into a GGUF or safetensors model. A quantized model
stays quantized, at the same size, and keeps the adapter.

examples:
  lorabake -m base-Q4_K_M.gguf --lora my-peft-folder -o merged.gguf
  lorabake -m base.gguf --lora a.safetensors --lora-scaled b.safetensors:0.6
  lorabake -m flux-Q4_K_S.gguf --lora-model-dir loras -p "<lora:ink:0.8>"

other commands, each with its own --help:
  inspect   what an adapter or a model holds, and whether they fit
  verify    how much of an adapter is in a merged model, whoever merged it
  convert   write an adapter for llama.cpp's --lora, or as one safetensors file
  layout    write a model's table of names, to override the C library's own""",
    ),
    "inspect": _Command(
        _add_inspect,
        "PATH [-m MODEL] [options]",
        """Show what an adapter or a model holds. Given a model too, show whether and
where the adapter fits, and exit with 1 if it does not.

examples:
  lorabake inspect ink.safetensors --plot ink.png
  lorabake inspect my-peft-folder -m base.gguf
  lorabake inspect merged.gguf""",
    ),
    "verify": _Command(
        _add_verify,
        "-m BASE --lora ADAPTER --merged MERGED [options]",
        """Measure how much of each adapter is in a merged model, whichever tool made it.
Exits with 1 if an adapter is lost or doubled, or other tensors are damaged.

example:
  lorabake verify -m base.gguf --lora-scaled ink.safetensors:0.8 --merged out.gguf""",
    ),
    "convert": _Command(
        _add_convert,
        "[-m MODEL] --lora ADAPTER [-o OUTPUT] [options]",
        """Write adapters in llama.cpp's format, for its --lora flag, laid out for a GGUF
model. Or write any adapter as one safetensors file that holds its own scales.

examples:
  lorabake convert -m base.gguf --lora my-peft-folder -o adapter.gguf
  lorabake convert --lora my-peft-folder -o adapter.safetensors""",
    ),
    "layout": _Command(
        _add_layout,
        "-m MODEL [-o OUTPUT] [options]",
        """Write a layout file: every name that adapters use for this model's weights, and
where each lies. The C library takes it in place of the one that it builds.

example:
  lorabake layout -m flux-Q4_K_S.gguf -o flux.layout.json""",
    ),
}


def split_command(arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    if arguments and arguments[0] in _COMMANDS:
        return arguments[0], arguments[1:]
    return "merge", arguments


def build_parser(command: str) -> argparse.ArgumentParser:
    add_flags, usage, description = _COMMANDS[command]
    parser = _Parser(
        prog="lorabake" if command == "merge" else f"lorabake {command}",
        usage=f"%(prog)s {usage}",
        description=description,
        formatter_class=_Formatter,
        add_help=False,
        allow_abbrev=False,  # an abbreviation that works today would break when a flag is added
    )
    add_flags(parser)
    _add_messages(parser)
    return parser
