"""What a user can do about a problem, as codes, and each front end's words for them.

The code that finds a problem does not know who called, so it names no flag and no argument: it returns or raises
`advise(problem, Remedy(code))`. The C library words the core's codes itself.
"""

from typing import Literal, NamedTuple, TypeAlias

# The command; Python's functions on files; Python's functions on arrays in memory.
FrontEnd: TypeAlias = Literal["command", "files", "arrays"]


class Wording(NamedTuple):
    """An imperative phrase for each front end. `{}` stands for the remedy's value, and `{flag}` for it with hyphens."""

    command: str
    files: str
    arrays: str | None = None  # None: as for files. Empty: there is no such remedy for arrays.


_TO_A_FILE = "merge into a file with apply_lora"
_GIVE_CONFIG = "put the {} that was saved with it beside it, in a folder of their own"
_WRITE_CONFIG = "write one: {} gives scale 1"
_GIVE_SCALE = "add its scale to the weights as {}, with the value 1 if it really has none"
_NAME_ARCHITECTURE = "merge into a GGUF that names its architecture"
# The layers that kohya's `split_qkv` trains in parts, in the original names and in diffusers'.
_FOUR_PARTS = "linear1|single_.*(to_[qkv]|proj_mlp)"
_THREE_PARTS = "attn.(qkv|to_[qkv]|add_[qkv]_proj)"

WORDINGS = {
    # Types and rounding
    "merged_type": Wording("use --merged-type {}", 'use merged_type="{}"', f'{_TO_A_FILE} and merged_type="{{}}"'),
    "wider_type": Wording(
        "choose a wider type with --merged-type",
        "choose a wider type with merged_type=",
        "load the model in a wider type",
    ),
    "lower_strength": Wording("lower the strength", "lower the strength"),
    "type": Wording("use --type {}", 'use type="{}"', f'{_TO_A_FILE} and type="{{}}"'),
    "auto_rounding": Wording("use --rounding auto", 'use rounding="auto"'),
    "imatrix": Wording("give an importance matrix with --imatrix", "give an importance matrix with imatrix="),
    "calibrate_auto": Wording("use --calibrate auto", 'use calibrate="auto"', ""),
    "calibrate": Wording("give the text with --calibrate", "give the text with calibrate=", ""),
    # Inputs
    "swap_inputs": Wording(
        "if model and adapter were swapped, give the model with -m and the adapter with --lora",
        "if model and adapter were swapped, give the model first",
        "give the model's arrays first, and the adapter's path second",
    ),
    "give_config": Wording(_GIVE_CONFIG, _GIVE_CONFIG),
    "write_config": Wording(_WRITE_CONFIG, _WRITE_CONFIG),
    "give_scale": Wording(_GIVE_SCALE, _GIVE_SCALE),
    "give_metadata": Wording(_NAME_ARCHITECTURE, _NAME_ARCHITECTURE, "give the GGUF's key-values with metadata="),
    "restore_qkv_scale": Wording(
        f"to restore that, use --rules '{_FOUR_PARTS}=4,{_THREE_PARTS}=3'",
        f'to restore that, give the Adapter rules=[("{_FOUR_PARTS}", 4), ("{_THREE_PARTS}", 3)]',
    ),
    "give_model": Wording("give that model with --{flag}", 'give that model too, under the role "{}"'),
    "high_noise": Wording(
        "send an adapter to the model for high noise with --role {} or the tag <lora:|high_noise|NAME:1>",
        'send an adapter to the model for high noise with Adapter(role="{}")',
    ),
    "list_tensors": Wording(
        "see the model's names with `lorabake inspect MODEL -v`",
        "see the model's names in the report of a merge without rules",
        "compare it with the keys of the weights",
    ),
    "skip_unmatched": Wording("merge the rest with --skip-unmatched", "merge the rest with skip_unmatched=True"),
    "name_map": Wording("describe the model with --name-map", "describe the model with name_map="),
    "tokenizer_from": Wording(
        "take the tokenizer with --tokenizer-from {}",
        'take the tokenizer with tokenizer_from="{}"',
        f'{_TO_A_FILE} and tokenizer_from="{{}}"',
    ),
    "keep_tokenizer": Wording(
        "keep the model's own with --keep-tokenizer", "keep the model's own with keep_tokenizer=True", ""
    ),
    "grow_folder": Wording(
        "merge into the safetensors folder, and convert the result if you need a GGUF",
        "merge into the safetensors folder, and convert the result if you need a GGUF",
        "merge into the safetensors folder with apply_lora, and load the result",
    ),
    "voxcpm_files": Wording(
        "give both of VoxCPM's GGUF files, the main one with -m and the other with --mmproj",
        'give both of VoxCPM\'s GGUF files, under the roles "model" and "mmproj"',
    ),
    # Converting adapters
    "convert_for_model": Wording("give the model with -m", "give the model"),
    "convert_to_safetensors": Wording("write a file that needs no model with -o NAME.safetensors", "write safetensors"),
    "leave_tensor_out": Wording("leave the tensor out with --rules", "leave the tensor out with the Adapter's rules"),
    # Running and writing
    "check_driver": Wording("check its driver and `lorabake --list-backends`", "check its driver"),
    "cpu_backend": Wording("use --backend cpu", 'use backend="cpu"'),
    "overwrite": Wording("replace it with --force", "replace it with overwrite=True", ""),
}


class Remedy(NamedTuple):
    code: str  # a key of WORDINGS
    value: str = ""

    def worded(self, front_end: FrontEnd) -> str:
        wording = WORDINGS[self.code]
        phrase: str | None = getattr(wording, front_end)
        # stable-diffusion.cpp, whose flags the command takes, keeps the underscore in its CLIP encoders' alone.
        flag = self.value if self.value.startswith("clip_") else self.value.replace("_", "-")
        return (wording.files if phrase is None else phrase).format(self.value, flag=flag)


class Advice(NamedTuple):
    """A problem and the alternative ways out of it. A remedy that is text reads the same in every front end."""

    problem: str
    remedies: tuple[Remedy | str, ...]

    def __str__(self) -> str:
        return worded(self, "files")


Message: TypeAlias = str | Advice


def advise(problem: Message, *remedies: Remedy | str) -> Advice:
    """`problem` needs no full stop, and remedies start in lower case. They join any that `problem` has already."""
    if isinstance(problem, Advice):
        return Advice(problem.problem, (*problem.remedies, *remedies))
    return Advice(problem, remedies)


def prefixed(preface: str, message: Message) -> Message:
    """The message behind a preface, with its remedies still as codes."""
    return message._replace(problem=preface + message.problem) if isinstance(message, Advice) else preface + message


def worded(message: Message, front_end: FrontEnd) -> str:
    if isinstance(message, str):
        return message
    problem = message.problem.removesuffix(".")
    phrases = (way if isinstance(way, str) else way.worded(front_end) for way in message.remedies)
    ways = ", or ".join(filter(None, phrases))
    return f"{problem}. {ways[0].upper()}{ways[1:]}." if ways else f"{problem}."
