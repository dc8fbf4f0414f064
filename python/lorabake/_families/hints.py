"""What the adapters at hand say about a model: the sizes of packed parts, and which costly targets they can reach."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

_UP_FACTOR = re.compile(
    r"(?P<module>.+?)\.(?:(?:lora_B|lora_up|lora\.up)(?:\.\w+)?(?:\.weight)?|weight\.lora_b|(?P<mlx>lora_b))"
)


@dataclass(frozen=True)
class Hints:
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
