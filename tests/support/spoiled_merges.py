"""Seeded merges by many routes, ways to spoil them, and what `verify` must say of each."""

import math
from functools import cache
from typing import NamedTuple

import gguf
import ml_dtypes
import numpy as np

from lorabake import _core, verify
from lorabake._calibrate.hessian import moments
from support import core
from support.calibration_inputs import correlated_inputs
from support.files import finish_gguf, quantize, write_peft

WIDTH, ROWS, VOCABULARY, TRAINED_TOKENS = 256, 64, 24, [20, 3, 11]
MODULES = {
    f"blk.{layer}.ffn_{part}.weight": f"model.layers.{layer}.mlp.{part}_proj"
    for layer in range(2)
    for part in ("gate", "up")
}
FIRST, SECOND, THIRD, LAST = MODULES
EMBEDDING, HEAD, UNTOUCHED = "token_embd.weight", "output.weight", "blk.0.attn_output.weight"
TYPES = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q6_K"]


class Encoded(NamedTuple):
    type: str
    data: bytes
    values: np.ndarray


def from_bytes(data, type_name):
    return Encoded(type_name, data, core.decode(data, type_name, (-1, WIDTH)))


def nearest(values, type_name):
    return from_bytes(quantize(values, type_name).tobytes(), type_name)


def bf16(values):
    return values.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float64)


def write(path, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(2)
    writer.add_head_count(4)
    for name, one in tensors.items():
        data = np.frombuffer(one.data, np.uint8).reshape(len(one.values), -1)
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[one.type])
    finish_gguf(writer)
    return path


class Case:
    """A model with the heavy tails, outlier columns and unequal rows of a real one, and an adapter of some size."""

    def __init__(self, folder, type_name, seed, size):
        self.folder, self.type, self.size, self.random = folder, type_name, size, np.random.default_rng(seed)
        rows = dict.fromkeys([*MODULES, UNTOUCHED], ROWS) | {EMBEDDING: VOCABULARY, HEAD: VOCABULARY}
        self.original = {name: self._weights(count) for name, count in rows.items()}
        self.base = {name: nearest(values, type_name) for name, values in self.original.items()}
        self.factors = {name: self.pair(size) for name in MODULES}
        self.changes = {name: 1.5 * up @ down for name, (up, down) in self.factors.items()}
        self.head = self.original[HEAD] + self.random.normal(0, 0.02, (VOCABULARY, WIDTH)).astype(np.float32)
        self.tokens = self._weights(len(TRAINED_TOKENS))
        tensors = {"lm_head.weight": self.head, "model.embed_tokens.token_adapter.trainable_tokens_delta": self.tokens}
        for name, (up, down) in self.factors.items():
            tensors |= {f"{MODULES[name]}.lora_B.weight": up, f"{MODULES[name]}.lora_A.weight": down}
        config = {"r": 4, "lora_alpha": 6, "modules_to_save": ["lm_head"], "trainable_token_indices": TRAINED_TOKENS}
        self.adapter = write_peft(folder / "style", {k: v.astype(np.float32) for k, v in tensors.items()}, **config)
        self.path = write(folder / "base.gguf", self.base)

    def _weights(self, rows):
        values = self.random.standard_t(6, (rows, WIDTH)) + 0.3 * self.random.normal(size=WIDTH)
        values[:, self.random.integers(WIDTH, size=2)] *= 5
        return (0.016 * values * self.random.lognormal(0, 0.2, (rows, 1))).astype(np.float32).astype(np.float64)

    def pair(self, size):
        """Factors whose product, times 1.5, is about `size` of the weights."""
        deviation = math.sqrt(size * 0.02 / 3)
        return (self.random.normal(0, deviation, (ROWS, 4)), self.random.normal(0, deviation, (4, WIDTH)))

    def targets(self, weights):
        table = weights[EMBEDDING].copy()
        table[TRAINED_TOKENS] = self.tokens
        return {name: weights[name] + self.changes.get(name, 0) for name in weights} | {
            EMBEDDING: table,
            HEAD: self.head,
        }

    def verify(self, tensors):
        return verify(self.path, self.adapter, write(self.folder / "merged.gguf", tensors), threads=1)

    @property
    def base_values(self):
        return {name: one.values for name, one in self.base.items()}


def without_bias(case, name, target, rounding="auto"):
    """lorabake's own rounding, of any target."""
    base = case.base[name]
    if name in (EMBEDDING, HEAD):
        is_same = (target == base.values).all(axis=1, keepdims=True)
        rows = [np.frombuffer(one.data, np.uint8).reshape(VOCABULARY, -1) for one in (base, nearest(target, case.type))]
        return from_bytes(np.where(is_same, *rows).tobytes(), case.type)
    stored = core.tensor("w.weight", case.original[name], case.type)
    change = (target - base.values).astype(np.float32)
    return from_bytes(core.merge_one(stored, {"w.diff": change}, rounding=rounding).data, case.type)


def with_feedback(case, name, target):
    """GPTQ around unbiased flips, for inputs with a few strong directions. A large change gets a new grid."""
    if name not in MODULES:
        return without_bias(case, name, target)
    grid = case.base[name] if case.size < 0.05 else nearest(target, case.type)
    blocks = np.frombuffer(grid.data, np.uint8).reshape(ROWS, WIDTH // 32, -1).copy()
    steps = blocks[..., :2].copy().view(np.float16).astype(np.float64).repeat(32, axis=2).reshape(ROWS, WIDTH)
    directions = case.random.normal(size=(WIDTH, WIDTH)) / np.arange(1, WIDTH + 1) ** 0.8
    inputs = directions @ directions.T
    lower = np.linalg.cholesky((inputs + 0.01 * np.diag(inputs).mean() * np.eye(WIDTH))[::-1, ::-1])
    feedback = (lower / np.diag(lower))[::-1, ::-1]
    least, most = (-127, 127) if case.type == "Q8_0" else (-8, 7)
    codes, errors = np.floor(target / steps + case.random.random(target.shape)), np.zeros_like(target)
    for column in range(WIDTH):
        owed = errors[:, :column] @ feedback[:column, column]
        codes[:, column] = np.clip(codes[:, column] + np.round(owed / steps[:, column]), least, most)
        errors[:, column] = target[:, column] - codes[:, column] * steps[:, column]
    codes = codes.astype(np.int8).reshape(ROWS, -1, 32)
    nibbles = (codes + 8).view(np.uint8)
    blocks[..., 2:] = codes.view(np.uint8) if case.type == "Q8_0" else nibbles[..., :16] | nibbles[..., 16:] << 4
    return from_bytes(blocks.tobytes(), case.type)


@cache
def calibration():
    return moments(correlated_inputs(0, 1024, WIDTH)[0], "w.weight")


def calibrated(case, name, target):
    """lorabake's own error feedback, which also refits the scales."""
    if name not in MODULES:
        return without_bias(case, name, target)
    stored, out = core.tensor("w.weight", case.original[name], case.type), bytearray(len(case.base[name].data))
    inputs = {"importance": calibration().importance.tobytes(), "hessians": [core.tensor("h", calibration().table)]}
    model = core.bind([stored], [({"w.diff": target - case.base[name].values}, 1)])
    model.run([_core.Task("model", stored.name, sink=_core.Sink.memory(out), **inputs)])
    return from_bytes(bytes(out), case.type)


def in_bf16(case, name, target):
    """As PEFT merges a model that was loaded in BF16."""
    if name not in MODULES:
        return bf16(target)
    up, down = case.factors[name]
    return bf16(bf16(case.original[name]) + bf16(1.5 * bf16(bf16(up) @ bf16(down))))


# Each says whether it starts from the original, and rounds one tensor's target.
ROUTES = {
    "lorabake": (False, without_bias),
    "stochastic": (False, lambda case, name, target: without_bias(case, name, target, "stochastic")),
    "exported to F16": (False, lambda case, name, target: nearest(target, "F16")),
    "original to F16": (True, lambda case, name, target: nearest(target, "F16")),
    "original, quantized": (True, lambda case, name, target: nearest(target, case.type)),
    "original to Q5_K": (True, lambda case, name, target: nearest(target, "Q5_K")),
    "BF16 arithmetic": (True, lambda case, name, target: nearest(in_bf16(case, name, target), "F16")),
    "error feedback": (False, with_feedback),
    "calibrated": (False, calibrated),
}
ONLY_IN = {"error feedback": ["Q8_0", "Q4_0"], "calibrated": ["Q8_0", "Q4_0", "Q4_K", "Q6_K"]}


def merged_by(case, route, spoil=None):
    """The file's tensors, and the values that were rounded into them."""
    is_from_original, rounded = ROUTES[route]
    weights = case.original if is_from_original else case.base_values
    targets = case.targets(weights)
    targets |= spoil(case, weights, targets) if spoil else {}
    return {name: rounded(case, name, target) for name, target in targets.items()}, targets


SIZES = [0.004, 0.01, 0.02, 0.05, 0.12]


def assert_good_merges_pass(tmp_path, type_name, size):
    case = Case(tmp_path, type_name, (TYPES.index(type_name), SIZES.index(size)), size)
    for route in ROUTES:
        if type_name in ONLY_IN.get(route, TYPES):
            result = case.verify(merged_by(case, route)[0])
            assert result.problems == [], (route, result.problems)
            assert result.conclusive or size < 0.02, (route, result.warnings)


def times(factor, *names, rows=slice(None)):
    def spoil(case, weights, targets):
        spoiled = {name: targets[name].copy() for name in names}
        for name in names:
            spoiled[name][rows] += (factor - 1) * (targets[name] - weights[name])[rows]
        return spoiled

    return spoil


def with_rows(name, rows, values):
    def spoil(case, weights, targets):
        spoiled = targets[name].copy()
        spoiled[rows] = values(targets[name])
        return {name: spoiled}

    return spoil


def another_adapter(strength, *names):
    return lambda case, _, targets: {n: targets[n] + 1.5 * strength * np.matmul(*case.pair(case.size)) for n in names}


# Whether a fault is a multiple of the declared change, and the targets that it spoils.
SPOILS = {
    "a tensor is missing": (True, times(0, SECOND)),
    "a layer is missing": (True, times(0, THIRD, LAST)),
    "half of a tensor is missing": (True, times(0, FIRST, rows=slice(ROWS // 2))),
    "a tensor is reversed": (True, times(-1, FIRST)),
    "a tensor is doubled": (True, times(2, THIRD)),
    "a tensor is 300 times too strong": (True, times(300, LAST)),
    "the strength is a third": (True, times(1 / 3, *MODULES)),
    "the strength is 1.7": (True, times(1.7, *MODULES)),
    "the head is missing": (True, times(0, HEAD)),
    "the tokens are missing": (True, times(0, EMBEDDING)),
    "one token is missing": (False, times(0, EMBEDDING, rows=TRAINED_TOKENS[0])),
    "some rows are zero": (False, with_rows(SECOND, slice(9, 14), lambda values: 0)),
    "one untouched row is zero": (False, with_rows(UNTOUCHED, 41, lambda values: 0)),
    "two rows are swapped": (False, with_rows(LAST, [6, 7], lambda values: values[[7, 6]])),
    "a second adapter": (False, another_adapter(5, *MODULES)),
    "a second adapter elsewhere": (False, another_adapter(5, UNTOUCHED)),
}


def is_above_the_noise(fault, noise, is_multiple):
    """From the errors of the unspoiled merge. A fault of known direction must stand 12 deviations clear of what they
    project on it. Any other must be 3 times as large as they are, or 6 times in a row."""
    if is_multiple:
        return np.sum(fault**2) > 12 * math.sqrt(np.sum(fault**2 * np.mean(noise**2, axis=1, keepdims=True)))
    fault_rows, noise_rows = np.linalg.norm(fault, axis=1), np.linalg.norm(noise, axis=1)
    return np.linalg.norm(fault) > 3 * np.linalg.norm(noise) or np.any(fault_rows > 6 * noise_rows)


def assert_spoiled_merges_fail(tmp_path, type_name, route):
    case = Case(tmp_path, type_name, (7, TYPES.index(type_name)), 0.03)
    good, good_targets = merged_by(case, route)
    wanted, is_from_original = case.targets(case.base_values), ROUTES[route][0]
    above = 0
    for label, (is_multiple, spoil) in SPOILS.items():
        targets = spoil(case, case.original if is_from_original else case.base_values, good_targets)
        result = case.verify(good | {name: ROUTES[route][1](case, name, target) for name, target in targets.items()})
        named = {*result.altered, *result.misapplied}
        assert named <= targets.keys(), label
        for name, target in targets.items():
            # Another tool may quantize afresh, so the noise is at least that of the original in the file's type.
            fresh = nearest(case.original[name], good[name].type).values - case.original[name]
            noise = np.hypot(good[name].values - wanted[name], 0 if is_multiple else fresh)
            if is_above_the_noise(target - good_targets[name], noise, is_multiple):
                above += 1
                assert (result.ok, name in named) == (False, True), (label, name)
        assert not (is_multiple and result.ok and result.conclusive), label
    assert above >= 10
