"""`--list-backends`."""

from lorabake import _core


def backend_lines() -> list[str]:
    rows = [("cpu", _core.kernel_sets()[0])]
    for backend in _core.backends():
        rows += [(device.name, device.description) for device in backend.devices]
        if not backend.devices and backend.name != "rpc":  # which only the tests give a device
            rows.append((backend.name, "built, but finds no device" if backend.is_built else _missing(backend.flag)))
    state = "built" if _core.has_fused_kernel else _missing("LORABAKE_CUDA")
    return [*(f"{name:<8} {text}" for name, text in rows), "", f"The fused kernel for CUDA tensors is {state}"]


def _missing(flag: str) -> str:
    return f'not built: install with CMAKE_ARGS="-D{flag}=ON"'
