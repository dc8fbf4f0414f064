"""An adapter's change, block by block: what the charts draw."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

# The first number that stands alone in a name, dotted or flattened, counts the blocks.
_BLOCK = re.compile(r"(.+?)[._](\d{1,3})(?:[._]|$)")
# Says who trained the adapter, and nothing about the place.
_TRAINER_PREFIX = re.compile(r"^(?:(?:base_model|model|diffusion_model)\.|(?:lora_unet|lora|lycoris)_+)+")


@dataclass(frozen=True)
class BlockChange:
    stack: str  # such as "double_blocks"; for a module outside any stack, its own name
    index: int | None
    change: float  # the root mean square over the block's modules


def by_block(changes: Iterable[tuple[str, float]]) -> list[BlockChange]:
    """Gathers (name of a module or tensor, its change) into blocks, sorted by stack and index."""
    squares: dict[tuple[str, int | None], list[float]] = defaultdict(list)
    for name, change in changes:
        place = _TRAINER_PREFIX.sub("", name)
        block = _BLOCK.match(place)
        if math.isfinite(change):
            squares[(block[1], int(block[2])) if block else (place, None)].append(change * change)
    blocks = [BlockChange(*place, math.sqrt(sum(values) / len(values))) for place, values in squares.items()]
    return sorted(blocks, key=lambda block: (block.index is None, block.stack, block.index))


def stacks(blocks: Iterable[BlockChange]) -> dict[str, list[float]]:
    """Each stack's changes from block 0 on, with 0 for the blocks that the adapter leaves out."""
    series: dict[str, list[float]] = defaultdict(list)
    for block in blocks:
        if block.index is not None:
            values = series[block.stack]
            values += [0.0] * (block.index + 1 - len(values))
            values[block.index] = block.change
    return dict(series)
