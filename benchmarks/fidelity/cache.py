"""A folder of results that are made once, so that an interrupted run carries on."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cache:
    folder: Path

    def path(self, name: str, make: Callable[[Path], object]) -> Path:
        """The file or folder `name`, written by `make` unless it is there already."""
        target = self.folder / name
        if not target.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f"partial-{name}")
            make(partial)
            partial.rename(target)
        return target

    def figures(self, name: str, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
        path = self.path(f"{name}.json", lambda out: out.write_text(json.dumps(measure())))
        return dict(json.loads(path.read_text()))
