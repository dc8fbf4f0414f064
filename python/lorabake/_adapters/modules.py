"""An adapter's tensors, grouped by the module that they change."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from lorabake._adapters.tensors import renamed, transposed
from lorabake._core import Tensor, parse_key

# The algorithms that have a scale, in PEFT's words, and the factors whose first axis is the rank.
RANKED_FACTORS = {
    "LORA": ("lora_A.weight", "lora_embedding_A"),
    "LOHA": ("hada_w1_b",),
    "LOKR": ("lokr_w2_b", "lokr_w1_b"),
}
_WHOLE_LOKR_FACTORS = ("lokr_w1", "lokr_w2")


@cache
def _role(suffix: str) -> str:
    return parse_key(f"module.{suffix}")[1] or suffix


def split_key(key: str) -> tuple[str, str]:
    """The module and the role. The role of a bare parameter is its last component, such as "weight"."""
    module, role = parse_key(key)
    if not role:
        module, _, role = key.rpartition(".")
    return module, role


@dataclass
class Module:
    """Parts are found by any spelling of their suffix, and keep the file's spelling until they are replaced."""

    name: str
    parts: dict[str, Tensor] = field(default_factory=dict)
    scale: float | None = None

    def get(self, suffix: str) -> Tensor | None:
        return self.parts.get(_role(suffix))

    def pop(self, suffix: str) -> Tensor | None:
        return self.parts.pop(_role(suffix), None)

    def put(self, suffix: str, tensor: Tensor) -> None:
        self.parts[_role(suffix)] = renamed(tensor, f"{self.name}.{suffix}")

    def rename(self, name: str) -> None:
        self.parts = {role: renamed(part, name + part.name[len(self.name) :]) for role, part in self.parts.items()}
        self.name = name

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def algorithm(self) -> str | None:
        """Which of the algorithms that have a scale it uses, if any."""
        found = (name for name, suffixes in RANKED_FACTORS.items() if any(map(self.get, suffixes)))
        return next(found, "LOKR" if self.is_whole_lokr else None)

    @property
    def rank(self) -> int | None:
        factors = (self.get(suffix) for suffixes in RANKED_FACTORS.values() for suffix in suffixes)
        return next((factor.shape[0] for factor in factors if factor and factor.shape), None)

    @property
    def is_whole_lokr(self) -> bool:
        return all(map(self.get, _WHOLE_LOKR_FACTORS))

    def matrix_pair(self) -> tuple[Tensor, Tensor] | None:
        """The down and up factors of a linear layer's LoRA."""
        down, up = self.get("lora_A.weight"), self.get("lora_B.weight")
        return (down, up) if down and up and len(down.shape) == len(up.shape) == 2 else None

    def transpose_product(self) -> None:
        """(B·A)ᵀ = Aᵀ·Bᵀ."""
        down, up = self.parts[_role("lora_A.weight")], self.parts[_role("lora_B.weight")]
        self.put("lora_A.weight", transposed(up))
        self.put("lora_B.weight", transposed(down))


def group_by_module(tensors: Iterable[Tensor]) -> list[Module]:
    modules: dict[str, Module] = {}
    for tensor in tensors:
        name, role = split_key(tensor.name)
        parts = modules.setdefault(name, Module(name)).parts
        # A role that is spelled twice keeps both tensors, for the core to report.
        parts[tensor.name if role in parts else role] = tensor
    return list(modules.values())


def tensors_of(modules: Iterable[Module]) -> list[Tensor]:
    return [part for module in modules for part in module.parts.values()]


def scales_of(modules: Iterable[Module]) -> dict[str, float]:
    return {module.name: module.scale for module in modules if module.scale is not None}
