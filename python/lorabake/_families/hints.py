"""What adapters' keys and shapes show of their model: its modules' sizes, and which costly targets they can reach.

A module's size shows only in its factors, so this file, alone among the families, knows algorithms' suffixes. An
algorithm that is missing here merges all the same, but gives no evidence of a family or of a packed part's size.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from lorabake import _core

# The factors whose first axes multiply to a module's rows, and those whose other axes multiply to its columns.
_ROW_FACTORS = ("lora_up.weight", "hada_w1_a", "lokr_w1", "lokr_w1_a", "lokr_w2", "lokr_w2_a", "diff")
_COLUMN_FACTORS = ("lora_down.weight", "hada_w1_b", "lokr_w1", "lokr_w1_b", "lokr_w2", "lokr_w2_b", "diff")
_UP_FACTOR = re.compile(
    r"(?P<module>.+?)\.(?:(?:lora_B|lora_up|lora\.up)(?:\.\w+)?(?:\.weight)?|weight\.lora_b|(?P<mlx>lora_b))"
)


@dataclass(frozen=True)
class Hints:
    """The keys of the adapters that a layout is built for."""

    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # by adapter key
    names_are_mapped: bool = False  # a name map stands between the keys and our names

    def may_reach(self, pattern: str) -> bool:
        """Whether some key may hold `pattern`. Without adapters, as for a layout file, any may."""
        return self.names_are_mapped or not self.shapes or bool(re.search(pattern, self._keys, re.MULTILINE))

    def rows(self, module: str) -> int | None:
        """The output size of the adapter's module that ends in `module`, if its low-rank pairs agree on one."""
        return self._rows.get(module)

    @cached_property
    def _keys(self) -> str:
        return "\n".join(self.shapes)

    @cached_property
    def _rows(self) -> dict[str, int | None]:
        rows: dict[str, int | None] = {}
        for key, shape in self.shapes.items():
            if len(shape) == 2 and (match := _UP_FACTOR.fullmatch(key)):
                size = shape[1 if match["mlx"] else 0]
                words = match["module"].split(".")
                for ending in (".".join(words[start:]) for start in range(len(words))):
                    if rows.setdefault(ending, size) != size:
                        rows[ending] = None
        return rows


def module_sizes(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, int]]:
    """The rows and columns of each module that these keys adapt. A size that they do not show is 0."""
    modules: dict[str, dict[str, tuple[int, ...]]] = {}
    for key, shape in shapes.items():
        module, suffix = _core.parse_key(key)
        modules.setdefault(module, {})[suffix] = shape
    return {module: _module_size(factors) for module, factors in modules.items()}


def _module_size(factors: Mapping[str, tuple[int, ...]]) -> tuple[int, int]:
    rows = [math.prod(factors[suffix][:1]) for suffix in _ROW_FACTORS if suffix in factors]
    columns = [math.prod(factors[suffix][1:]) for suffix in _COLUMN_FACTORS if suffix in factors]
    return math.prod(rows) if rows else 0, math.prod(columns) if columns else 0
