"""Merge LoRA-family adapters into GGUF and safetensors models, quantized ones included."""

TYPE_CHECKING = False  # spares the import of `typing`
if TYPE_CHECKING:
    from lorabake._api.apply_in_place import apply_in_place
    from lorabake._api.apply_lora import apply_lora
    from lorabake._api.apply_to_copy import apply_to_copy
    from lorabake._api.switcher import Switcher
    from lorabake._base.adapter import Adapter
    from lorabake._base.errors import LorabakeError
    from lorabake._base.reports import Progress, Report, Verification
    from lorabake._core import __version__
    from lorabake._models.arrays import Blocks
    from lorabake._tools.verify import verify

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
    "apply_to_copy",
    "verify",
]

# Each name is imported at its first use, so that `lorabake --help` starts at once.
_HOMES = {
    "Adapter": "_base.adapter",
    "Blocks": "_models.arrays",
    "LorabakeError": "_base.errors",
    "Progress": "_base.reports",
    "Report": "_base.reports",
    "Switcher": "_api.switcher",
    "Verification": "_base.reports",
    "__version__": "_core",
    "apply_in_place": "_api.apply_in_place",
    "apply_lora": "_api.apply_lora",
    "apply_to_copy": "_api.apply_to_copy",
    "verify": "_tools.verify",
}


if not TYPE_CHECKING:  # to a type checker it would excuse every misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
