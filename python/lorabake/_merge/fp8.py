"""Scaled fp8 whose scale the caller has left out, as `named_parameters()` does with buffers."""

from lorabake import _core
from lorabake._base.errors import LorabakeError

# The two largest finite magnitudes, in both signs. A scale is chosen to reach them; real weights stay far below.
_TOP_CODES = {"F8_E4M3": b"\x7d\x7e\xfd\xfe", "F8_E5M2": b"\x7a\x7b\xfa\xfb"}
_PIECE_BYTES = 2**18


def check_is_unscaled(weight: _core.Tensor) -> None:
    codes = _TOP_CODES.get(weight.type, b"")
    for start in range(0, weight.nbytes, _PIECE_BYTES) if codes else ():
        piece = weight.source.read(weight.offset + start, min(_PIECE_BYTES, weight.nbytes - start))
        if any(code in piece for code in codes):
            raise LorabakeError(
                "unsupported",
                f"{weight.name} reaches the top of {weight.type}'s range, as scaled weights do, and has no scale. "
                f"Add its scale to the weights as {weight.name}_scale, with the value 1 if it really has none.",
            )
