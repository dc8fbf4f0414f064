"""One case for each algorithm and form: its tensors, and the documented result as a float64 formula."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from support.files import normal

RANK, ALPHA = 3, 5.0
SCALE = ALPHA / RANK


class Case(NamedTuple):
    tensors: dict[str, np.ndarray]  # by suffix
    merged: Callable[[np.ndarray, float], np.ndarray]  # from the weight and the strength

    def named(self, module):
        return {f"{module}.{suffix}": tensor for suffix, tensor in self.tensors.items()}


def make_case(name, shape, seed=0):
    """`shape` is `[out, in, *kernel]`, with `out` a multiple of 16 and `in` of 8."""
    draws = iter(range(100))

    def draw(*sizes, deviation=0.1):
        return normal((seed, next(draws)), *sizes, deviation=deviation).astype(np.float64)

    tensors, formula = ALGORITHMS[name](draw, *shape)
    tensors = {suffix: np.asarray(tensor, np.float32) for suffix, tensor in tensors.items()}
    return Case(tensors, lambda weight, strength=1.0: formula(np.asarray(weight, np.float64), strength))


def _adding(delta):
    return lambda weight, strength: weight + strength * delta.reshape(weight.shape)


def _towards(trained):
    return lambda weight, strength: weight + strength * (trained(weight) - weight)


def _along(vector, axis, weight):
    return vector.reshape([-1 if index == axis else 1 for index in range(weight.ndim)])


def _tucker(core, left, right):
    return np.einsum("pq...,po,qi->oi...", core, left, right)


def _lora(draw, rows, channels, *kernel):
    down, up = draw(RANK, channels, *kernel), draw(rows, RANK, *[1] * len(kernel))
    delta = SCALE * up.reshape(rows, -1) @ down.reshape(RANK, -1)
    return {"lora_down.weight": down, "lora_up.weight": up, "alpha": ALPHA}, _adding(delta)


def _lora_tucker(draw, rows, channels, *kernel):
    ones = [1] * len(kernel)
    down, up, core = draw(RANK, channels, *ones), draw(rows, RANK, *ones), draw(RANK, RANK, *kernel, deviation=0.5)
    delta = SCALE * _tucker(core, up.reshape(rows, -1).T, down.reshape(RANK, -1))
    return {"lora_down.weight": down, "lora_up.weight": up, "lora_mid.weight": core, "alpha": ALPHA}, _adding(delta)


def _loha(draw, rows, channels, *kernel):
    tensors, delta = {"alpha": ALPHA}, SCALE
    for side in "12":
        left, right = draw(rows, RANK, deviation=0.2), draw(RANK, channels * int(np.prod(kernel)), deviation=0.2)
        tensors |= {f"hada_w{side}_a": left, f"hada_w{side}_b": right}
        delta = delta * (left @ right)
    return tensors, _adding(delta)


def _loha_tucker(draw, rows, channels, *kernel):
    tensors, delta = {"alpha": ALPHA}, SCALE
    for side in "12":
        core, left, right = draw(RANK, RANK, *kernel, deviation=2), draw(RANK, rows), draw(RANK, channels)
        tensors |= {f"hada_t{side}": core, f"hada_w{side}_a": left, f"hada_w{side}_b": right}
        delta = delta * _tucker(core, left, right)
    return tensors, _adding(delta)


def _kronecker(outer, inner):
    return np.kron(outer.reshape(*outer.shape, *[1] * (inner.ndim - 2)), inner)


def _lokr_whole(draw, rows, channels, *kernel):
    outer, inner = draw(4, 2), draw(rows // 4, channels // 2, *kernel)
    return {"lokr_w1": outer, "lokr_w2": inner, "alpha": 1e4}, _adding(_kronecker(outer, inner))


def _lokr_factored(draw, rows, channels, *kernel):
    a1, b1 = draw(8, 2, deviation=0.5), draw(2, 4, deviation=0.5)
    a2, b2 = draw(rows // 8, RANK), draw(RANK, channels // 4 * int(np.prod(kernel)))
    tensors = {"lokr_w1_a": a1, "lokr_w1_b": b1, "lokr_w2_a": a2, "lokr_w2_b": b2, "alpha": ALPHA}
    return tensors, _adding(SCALE * _kronecker(a1 @ b1, (a2 @ b2).reshape(rows // 8, channels // 4, *kernel)))


def _lokr_tucker(draw, rows, channels, *kernel):
    outer, core = draw(2, 4, deviation=0.5), draw(RANK, RANK, *kernel, deviation=0.5)
    left, right = draw(RANK, rows // 2), draw(RANK, channels // 4)
    tensors = {"lokr_w1": outer, "lokr_t2": core, "lokr_w2_a": left, "lokr_w2_b": right, "alpha": ALPHA}
    return tensors, _adding(SCALE * _kronecker(outer, _tucker(core, left, right)))


def _dora(inner, axis, suffix="dora_scale"):
    def build(draw, *shape):
        tensors, additive = inner(draw, *shape)
        lengths = np.float32(0.03 * np.sqrt(np.prod(shape) / shape[axis]) * (1 + draw(shape[axis])))
        epsilon = np.finfo(np.float32).eps if suffix == "dora_scale" else 0

        def trained(weight):
            summed = additive(weight, 1)
            others = tuple(index for index in range(weight.ndim) if index != axis)
            norms = np.sqrt(np.square(summed).sum(others, keepdims=True))
            return summed * _along(lengths, axis, weight) / (norms + epsilon)

        stored = _along(lengths, axis, np.empty(shape)) if suffix == "dora_scale" else lengths
        return {**tensors, suffix: stored}, _towards(trained)

    return build


def _glora(is_old):
    def build(draw, rows, channels, *kernel):
        ones = [1] * len(kernel)
        factors = draw(channels, RANK, *ones), draw(RANK, channels, *ones), draw(rows, RANK, *ones)
        factors += (draw(RANK, channels, *kernel),)
        a1, a2, b1, b2 = (factor.reshape(len(factor), -1) for factor in factors)

        def trained(weight):
            mixed = np.einsum("oi...,ij->oj...", weight, a1 @ a2)
            return weight + SCALE * (mixed + (b1 @ b2).reshape(weight.shape))

        names = ("a2", "a1", "b2", "b1") if is_old else ("a1", "a2", "b1", "b2")
        tensors = {f"{name}.weight": factor for name, factor in zip(names, factors, strict=True)}
        return {**tensors, "alpha": ALPHA}, _towards(trained)

    return build


def _ia3(axis, is_peft):
    def build(draw, *shape):
        gains = np.float32(1 + draw(shape[axis]))
        peft = {"ia3_l": gains[:, None] if axis == 0 else gains[None, :]}
        tensors = peft if is_peft else {"weight": gains - 1, "on_input": axis}
        return tensors, _towards(lambda weight: weight * _along(gains, axis, weight))

    return build


def _rotations(blocks, limit, strength):
    skew = blocks - blocks.swapaxes(-1, -2)
    if limit:
        skew = skew * min(1, limit / (np.linalg.norm(skew) + 1e-8))
    identity = np.eye(blocks.shape[-1])
    return strength * (identity + skew) @ np.linalg.inv(identity - skew) + (1 - strength) * identity


def _oft(draw, rows, *rest):
    blocks, rescale = draw(rows // 8, 8, 8), np.float32(1 + draw(rows, *[1] * len(rest)))
    alpha = np.float32(0.5 * np.linalg.norm(blocks) / rows)  # tight enough to act

    def merged(weight, strength):
        rotations = _rotations(blocks, alpha * rows, strength)
        rotated = rotations.swapaxes(1, 2) @ weight.reshape(rows // 8, 8, -1)
        return rotated.reshape(weight.shape) * (1 + strength * (rescale.astype(np.float64) - 1))

    return {"oft_blocks": blocks, "rescale": rescale, "alpha": alpha}, merged


def _boft(draw, rows, *_):
    blocks = draw(3, rows // 4, 4, 4)

    def merged(weight, strength):
        result = weight.reshape(rows, -1)
        for stage, rotations in enumerate(_rotations(blocks, 0, strength)):
            order = np.arange(rows).reshape(-1, 2, 2 << stage).swapaxes(1, 2).ravel()
            result = (rotations @ result[order].reshape(rows // 4, 4, -1)).reshape(rows, -1)[np.argsort(order)]
        return result.reshape(weight.shape)

    return {"oft_blocks": blocks}, merged


def _peft_oft(draw, rows, channels, *kernel):
    count = channels * int(np.prod(kernel)) // 4
    triangles, skew = draw(count, 6), np.zeros((count, 4, 4))
    skew[(slice(None), *np.triu_indices(4, 1))] = triangles
    skew -= skew.swapaxes(1, 2).copy()
    rotations = sum(factor * np.linalg.matrix_power(skew, power) for power, factor in enumerate([1, 2, 2, 2, 1]))

    def trained(weight):
        return np.einsum("onc,nkc->onk", weight.reshape(rows, count, 4), rotations).reshape(weight.shape)

    return {"oft_R.weight": triangles, "oft_series_terms": 5}, _towards(trained)


def _difference(draw, *shape):
    delta = draw(*shape, deviation=0.01)
    return {"diff": delta, "alpha": ALPHA}, _adding(delta)


def _replacement(draw, *shape):
    values = draw(*shape, deviation=0.02)
    return {"set_weight": values}, _towards(lambda weight: values)


ALGORITHMS = {
    "lora": _lora,
    "lora-tucker": _lora_tucker,
    "loha": _loha,
    "loha-tucker": _loha_tucker,
    "lokr-whole": _lokr_whole,
    "lokr-factored": _lokr_factored,
    "lokr-tucker": _lokr_tucker,
    "dora-rows": _dora(_lora, 0),
    "dora-channels": _dora(_lora, 1),
    "dora-peft": _dora(_lora, 0, "lora_magnitude_vector"),
    "dora-loha": _dora(_loha, 0),
    "dora-lokr": _dora(_lokr_factored, 1),
    "glora": _glora(is_old=False),
    "glora-old": _glora(is_old=True),
    "ia3-rows": _ia3(0, is_peft=False),
    "ia3-channels": _ia3(1, is_peft=False),
    "ia3-peft-rows": _ia3(0, is_peft=True),
    "ia3-peft-channels": _ia3(1, is_peft=True),
    "oft": _oft,
    "boft": _boft,
    "oft-peft": _peft_oft,
    "diff": _difference,
    "replacement": _replacement,
}
