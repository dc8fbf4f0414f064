"""Merge LoRA-family adapters into GGUF and safetensors models, quantized ones included."""

from importlib import import_module

TYPE_CHECKING = False  # spares the import of `typing`
if TYPE_CHECKING:
    from lorabake._adapter import Adapter
    from lorabake._api import apply_lora
    from lorabake._core import __version__
    from lorabake._errors import LorabakeError
    from lorabake._memory.arrays import Blocks
    from lorabake._memory.in_place import apply_in_place
    from lorabake._memory.switcher import Switcher
    from lorabake._report import Progress, Report, Verification
    from lorabake._verify import verify

__all__ = [
    "Adapter",
    "Blocks",
    "LorabakeError",
    "Progress",
    "Report",
    "Switcher",
    "Verification",
    "__version__",
    "apply_in_place",
    "apply_lora",
    "verify",
]

# Each name is imported at its first use, so that `lorabake --help` starts at once.
_HOMES = {
    "Adapter": "_adapter",
    "Blocks": "_memory.arrays",
    "LorabakeError": "_errors",
    "Progress": "_report",
    "Report": "_report",
    "Switcher": "_memory.switcher",
    "Verification": "_report",
    "__version__": "_core",
    "apply_in_place": "_memory.in_place",
    "apply_lora": "_api",
    "verify": "_verify",
}


if not TYPE_CHECKING:  # to a type checker it would excuse every misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
