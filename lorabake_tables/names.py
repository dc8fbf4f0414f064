"""One name or several, as tables write them."""

Names = str | tuple[str, ...]


def as_tuple(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names
