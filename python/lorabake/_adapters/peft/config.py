"""A PEFT config: whether it can be merged, the scale of each module, and the release that wrote it."""

import math
import re
from collections.abc import Collection, Iterator
from itertools import accumulate, islice
from typing import Any, NamedTuple

from lorabake._adapters.algorithms import ALGORITHMS
from lorabake._adapters.fields import Fields
from lorabake._adapters.modules import Module
from lorabake._base.errors import LorabakeError
from lorabake._base.patterns import MAX_SECONDS, Budget, ExpressionError, check_length
from lorabake._base.text import listed, quoted

_DEFAULT_RANK = _DEFAULT_ALPHA = 8
_VERSION = re.compile(r"(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(\.?dev)?")

_IN_PEFT = "Merge it in PEFT, with merge_and_unload()."
_LIVE = "Load it at run time instead."

ACTIVATED_LORA = f"an activated LoRA acts only after its trigger tokens, which fixed weights cannot do. {_LIVE}"

_UNMERGEABLE_FIELDS = {
    "alora_invocation_tokens": ACTIVATED_LORA,
    "invocation_string": ACTIVATED_LORA,
    "arrow_config": f"Arrow chooses among adapters for each token, which fixed weights cannot do. {_LIVE}",
    "use_qalora": f"QA-LoRA pools the inputs by the groups of the quantized model that it was trained on. {_LIVE}",
    "layer_replication": f"it adapts a model with copied layers, whose numbers are not the base's. {_IN_PEFT}",
    "kasa_config": f"KaSA first truncates the base by SVD, and the file lacks the result. {_IN_PEFT}",
    "use_bdlora": f"one of BD-LoRA's factors is stored as diagonal blocks. {_IN_PEFT}",
    "enable_lora": "it is in PEFT 0.2's format for fused layers. Merge it with that release.",
    "coft": f"constrained OFT projects its rotations anew on loading. {_IN_PEFT}",
}

_PROMPT_METHODS = {
    "PROMPT_TUNING",
    "MULTITASK_PROMPT_TUNING",
    "P_TUNING",
    "PREFIX_TUNING",
    "ADAPTION_PROMPT",
    "CPT",
    "CARTRIDGE",
}
_ROUTED_METHODS = {"XLORA", "POLY"}

_BASE_KEEPING_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_BASE_ALTERING_INITS = re.compile(r"pissa(_niter_\d+)?|olora|corda|astra|lora_ga|loftq")

# The heads that PEFT saves for these tasks, whether `modules_to_save` names them or not.
_TASK_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}

EXPERT_ORDER_FIELD = "lora_B_layout"  # Unsloth's name, which PEFT ignores

# With any of these set, what the tensors mean depends on the model.
MODEL_DEPENDENT_FIELDS = (
    *("fan_in_fan_out", "modules_to_save", "ensure_weight_tying"),
    *(name for row in ALGORITHMS.values() for name in row.model_dependent_fields),
)
_KNOWN_FIELDS = {
    # Those that are acted on.
    *("peft_type", "r", "rank_pattern", "alpha_pattern", "bias", EXPERT_ORDER_FIELD),
    *(name for row in ALGORITHMS.values() for name in (row.alpha_field, *row.fields)),
    *MODEL_DEPENDENT_FIELDS,
    *_UNMERGEABLE_FIELDS,
    # Those that cannot change the merged weights.
    *("task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "merge_weights"),
    *("modules_to_tie", "target_modules_to_tie", "megatron_config", "megatron_core", "qalora_group_size"),
    *("velora_config", "monteclora_config", "loftq_config", "eva_config", "corda_config", "astra_config"),
    *("lora_ga_config", "init_weights"),
}
# What other trainers note down of their runs.
_BOOKKEEPING = re.compile(
    r"_.*|.*((?<!con)(?<!in)version|dropout|dtype|_lr|_lr_ratio)"
    r"|model_type|base_model(_name)?|description|(comment|note|remark)s?"
)

MAX_PATTERNS = 50_000
MAX_TOTAL_LENGTH = 2_000_000

_PLAIN_PATH = re.compile(r"(\^?)([\w.\0-]+)\$?")


class Release(NamedTuple):
    number: tuple[int, int, int]  # (0, 0, 0) before 0.18, which first recorded it
    is_development: bool = False


class PeftConfig:
    """A config that has been found mergeable. All the configs of one adapter share a `budget` for their patterns."""

    def __init__(self, fields: Fields, budget: Budget, harmless_fields: Collection[str] = ()) -> None:
        self.fields, self.budget = fields, budget
        method = (fields.text("peft_type") or "LORA").strip().upper().removeprefix("PEFTTYPE.")
        _check_mergeable(fields, method, harmless_fields)
        self.algorithm = ALGORITHMS[method]
        if self.algorithm.alpha_field not in fields.values and fields.values.keys() & {"alpha", "lora_alpha"}:
            raise fields.invalid(self.algorithm.alpha_field, f"the alpha of a {method} adapter")
        self._ranks, self._alphas = fields.section("rank_pattern"), fields.section("alpha_pattern")
        self._rank_patterns = ModulePatterns(self._ranks.values, self._ranks.label, budget)
        self._alpha_patterns = ModulePatterns(self._alphas.values, self._alphas.label, budget)

    @property
    def release(self) -> Release:
        text = self.fields.text("peft_version")
        if text is None:
            return Release((0, 0, 0))
        if not (match := _VERSION.match(text)):
            raise self.fields.invalid("peft_version", 'a version, such as "0.22.0"')
        return Release((int(match[1]), int(match[2]), int(match[3] or 0)), bool(match[4]))

    @property
    def saved_modules(self) -> tuple[str, ...]:
        """The endings of the paths of the modules that were trained and saved whole."""
        return (*self.fields.names("modules_to_save"), *_TASK_HEADS.get(self.fields.text("task_type") or "", ()))

    @property
    def saves_biases(self) -> bool:
        return self.fields.values.get("bias") not in (None, False, "none")

    def rank_for(self, path: str, default: int = _DEFAULT_RANK) -> int:
        pattern = self._rank_patterns.first_match(path)
        return self.fields.count("r", default) if pattern is None else self._ranks.count(pattern)

    def scale_for(self, path: str, rank: int) -> float:
        pattern = self._alpha_patterns.first_match(path)
        alpha = (
            self.fields.number(self.algorithm.alpha_field, _DEFAULT_ALPHA)
            if pattern is None
            else self._alphas.number(pattern)
        )
        return alpha / (math.sqrt(rank) if self.fields.switch("use_rslora") else rank)

    def scale_of(self, module: Module, path: str, *, rank_is_optional: bool = False) -> float:
        """The scale of a module that has one, once its tensors are seen to be those that the config describes."""
        if module.algorithm is not self.algorithm:
            found = module.algorithm and module.algorithm.peft_type
            raise self.disagreement(f"is for {self.algorithm.peft_type}, but {module.name} is a {found}")
        rank = self.rank_for(path, (rank_is_optional and module.rank) or _DEFAULT_RANK)
        if module.rank not in (rank, None):
            raise self.disagreement(f"gives {module.name} the rank {rank}, but its factors have rank {module.rank}")
        if self.fields.switch("use_dora") and not (module.get("lora_magnitude_vector") or module.get("dora_scale")):
            raise self.disagreement(f"sets use_dora, but {module.name} has no lora_magnitude_vector")
        return self.scale_for(path, rank)

    def disagreement(self, finding: str) -> LorabakeError:
        return self.fields.disagreement(finding)


# Settings that have no right merge


def _check_mergeable(fields: Fields, method: str, harmless_fields: Collection[str]) -> None:
    if method not in ALGORITHMS:
        raise _refusal(fields, "peft_type", _why_not(method))
    for name, reason in _UNMERGEABLE_FIELDS.items():
        if fields.values.get(name):
            raise _refusal(fields, name, reason)
    _check_initialisation(fields)
    known = _KNOWN_FIELDS.union(harmless_fields)
    switched_on = (name for name, value in fields.values.items() if value and name not in known)
    if unknown := [f'"{name[:100]}"' for name in switched_on if not _BOOKKEEPING.fullmatch(name)]:
        raise LorabakeError(
            "unsupported",
            f"{fields.label} switches on {listed(unknown)}, which lorabake does not know and which may change the "
            "result. Merge it with the program that wrote it, since PEFT ignores fields that it does not know. Remove "
            "a field only if that program's loader does not use it to read the weights.",
        )


def _why_not(method: str) -> str:
    if method in _PROMPT_METHODS:
        return f"it adds learned tokens to the input and changes no weight. {_LIVE}"
    if method in _ROUTED_METHODS:
        return f"it mixes adapters anew for each input, which fixed weights cannot do. {_LIVE}"
    return f"lorabake merges PEFT's {', '.join(ALGORITHMS)}. {_IN_PEFT}"


def _check_initialisation(fields: Fields) -> None:
    name = "init_lora_weights"
    init = str(fields.values.get(name) or False)[:100].lower()
    if init in _BASE_KEEPING_INITS:
        return
    verb = "rewrote" if _BASE_ALTERING_INITS.fullmatch(init) else "is unknown, and may have rewritten"
    conversion = "" if init == "loftq" else "Save it again with path_initial_model_for_weight_conversion. Or: "
    raise _refusal(
        fields,
        name,
        f"this initialisation {verb} the base weights. The factors belong to that changed base, which the file "
        f"lacks. {conversion}If the model that you merge into is that changed base, set {name} to true.",
    )


def _refusal(fields: Fields, name: str, reason: str) -> LorabakeError:
    setting = f"{name} is {quoted(fields.values.get(name))}"
    return LorabakeError("unsupported", f"{fields.label}: {setting}, so the adapter cannot be merged: {reason}")


# Patterns


class _PlainPath(NamedTuple):
    """A pattern of word characters and dots. Converters write one for each of thousands of modules."""

    text: str
    wildcards: tuple[int, ...]  # the places of its unescaped dots, which match any character
    is_pinned: bool


def _as_plain_path(pattern: str) -> _PlainPath | None:
    # A NUL stands in for each escaped dot.
    match = _PLAIN_PATH.fullmatch(pattern.replace(r"\-", "-").replace(r"\.", "\0"))
    if not match or "\0" in pattern:
        return None
    wildcards = tuple(end - 1 for end in accumulate(len(word) + 1 for word in match[2].split(".")[:-1]))
    return _PlainPath(match[2].replace("\0", "."), wildcards, bool(match[1]))


class ModulePatterns:
    """A config's regular expressions, matched as PEFT matches them, but in bounded time.

    Each must match the end of a module's path, from its start or from after a dot. The first one wins.
    """

    def __init__(self, patterns: Collection[str], label: str, budget: Budget) -> None:
        if len(patterns) > MAX_PATTERNS or sum(map(len, patterns)) > MAX_TOTAL_LENGTH:
            limits = f"{MAX_PATTERNS:,} patterns, or of {MAX_TOTAL_LENGTH:,} characters in all"
            raise LorabakeError("invalid_config", f"{label} is over the limit of {limits}.")
        self._label, self._budget = label, budget
        self._positions = {pattern: position for position, pattern in enumerate(patterns)}
        self._compiled: dict[str, Any] = {}
        self._expressions: list[str] = []
        # Plain paths are looked up rather than tried in turn.
        self._plain_paths: dict[_PlainPath, str] = {}
        self._wildcards_by_length: dict[int, set[tuple[int, ...]]] = {}
        with budget.running():
            for pattern in self._positions:
                self._add(pattern)
        self._check_time()

    def first_match(self, path: str) -> str | None:
        if not self._positions:
            return None
        with self._budget.running():
            matches = list(self._plain_matches(path))
            matches += islice((pattern for pattern in self._expressions if self._matches(pattern, path)), 1)
        self._check_time()
        return min(matches, key=self._positions.__getitem__, default=None)

    def _add(self, pattern: str) -> None:
        try:
            check_length(pattern)
        except ExpressionError as error:
            raise self._refusal(pattern, error) from None
        if plain := _as_plain_path(pattern):
            self._plain_paths.setdefault(plain, pattern)
            self._wildcards_by_length.setdefault(len(plain.text), set()).add(plain.wildcards)
        else:
            self._expressions.append(pattern)

    def _plain_matches(self, path: str) -> Iterator[str]:
        for start in (0, *(place + 1 for place, character in enumerate(path) if character == ".")):
            for wildcards in self._wildcards_by_length.get(len(path) - start, ()):
                characters = list(path[start:])
                for place in wildcards:
                    characters[place] = "."
                for is_pinned in {False, start == 0}:
                    if pattern := self._plain_paths.get(_PlainPath("".join(characters), wildcards, is_pinned)):
                        yield pattern

    def _matches(self, pattern: str, path: str) -> bool:
        try:
            if pattern not in self._compiled:
                self._compiled[pattern] = self._budget.compile(pattern, r"\A(?:(.*\.)?({})$)")
            return self._budget.finds(self._compiled[pattern], path)
        except ExpressionError as error:
            raise self._refusal(pattern, error) from None

    def _check_time(self) -> None:
        if self._budget.is_spent:
            message = f"{self._label} has too many patterns to match within the limit of {MAX_SECONDS:g} s."
            raise LorabakeError("invalid_config", message)

    def _refusal(self, pattern: str, error: ExpressionError) -> LorabakeError:
        message = f"{self._label}: the pattern {quoted(pattern)} {error}. Write the modules' names instead."
        return LorabakeError("invalid_config", message)
