"""The other tools. Each runs once, on all cores, and is not made to wait for its output to reach the disk."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from . import timing
from .adapters import Adapter
from .inputs import Inputs
from .models import Model
from .timing import CORES, Measure

if TYPE_CHECKING:
    from .catalogue import Workload

EXPORT = "llama-export-lora"
QUANTIZE = "llama-quantize"
BOTH = f"{EXPORT} + {QUANTIZE}"
PEFT = "PEFT"
LOOP = "PyTorch loop"


@dataclass
class Bench:
    inputs: Inputs
    tiny: bool
    done: dict[tuple, Measure] = field(default_factory=dict)  # runs that several rows share

    @property
    def scratch(self) -> Path:
        return self.inputs.folder / "scratch"


class Peer(Protocol):
    def files(self, bench: Bench, workload: "Workload") -> list[Path]:
        """Makes the inputs that it needs beside lorabake's."""

    def measure(self, bench: Bench, name: str, workload: "Workload") -> dict[str, Measure]: ...


def _export(bench: Bench, model: Model, adapters: tuple[Adapter, ...]) -> Measure:
    base, loras = bench.inputs.model(model), [bench.inputs.gguf_adapter(model, adapter) for adapter in adapters]
    timing.clear(bench.scratch)
    timing.warm(base, *loras)
    output = bench.scratch / "exported.gguf"
    measure = timing.run([EXPORT, "-m", base, "--lora", ",".join(map(str, loras)), "-o", output, "-t", str(CORES)])
    return bench.done.setdefault((EXPORT, model.name, adapters), measure)


def _scaled(measure: Measure, timed: Model, whole: Model) -> Measure:
    if timed.layers == whole.layers:
        return measure
    note = f"scaled from {timed.layers} of {whole.layers} layers"
    return measure._replace(seconds=measure.seconds * whole.layers / timed.layers, note=note)


@dataclass(frozen=True)
class Quantize:
    """Of the F16 file that llama-export-lora makes from `model`."""

    model: Model
    mix: str

    def files(self, bench: Bench, workload: "Workload") -> list[Path]:
        return [bench.inputs.model(self.model), bench.inputs.gguf_adapter(self.model, Adapter())]

    def measure(self, bench: Bench, name: str, workload: "Workload") -> dict[str, Measure]:
        key = (QUANTIZE, self.model.name)
        if key in bench.done:
            shared = bench.done[key]._replace(note=f"one run of {QUANTIZE}, from F16, serves several rows")
            return {QUANTIZE: _scaled(shared, self.model, workload.model)}
        _export(bench, self.model, (Adapter(),))
        paths = [bench.scratch / "exported.gguf", bench.scratch / "quantized.gguf"]
        bench.done[key] = timing.run([QUANTIZE, *paths, self.mix, str(CORES)])
        return {QUANTIZE: _scaled(bench.done[key], self.model, workload.model)}


@dataclass(frozen=True)
class ExportLora:
    model: Model  # may have fewer layers than the workload's
    then: Quantize | None = None

    def files(self, bench: Bench, workload: "Workload") -> list[Path]:
        adapters = [bench.inputs.gguf_adapter(self.model, adapter) for adapter in workload.adapters]
        return [bench.inputs.model(self.model), *adapters, *(self.then.files(bench, workload) if self.then else [])]

    def measure(self, bench: Bench, name: str, workload: "Workload") -> dict[str, Measure]:
        # This goes first, since the export that it needs may be the one wanted here.
        quantize = self.then.measure(bench, name, workload)[QUANTIZE] if self.then else None
        export = bench.done.get((EXPORT, self.model.name, workload.adapters))
        export = _scaled(export or _export(bench, self.model, workload.adapters), self.model, workload.model)
        if workload.model.tokens > self.model.tokens:
            export = export._replace(note="on the model without the large vocabulary")
        return {EXPORT: export} | ({BOTH: export.then(quantize)} if quantize else {})


@dataclass(frozen=True)
class Peft:
    model: Model  # the same weights as a Hugging Face folder

    def files(self, bench: Bench, workload: "Workload") -> list[Path]:
        return [bench.inputs.model(self.model), bench.inputs.adapter(self.model, workload.adapters[0])]

    def measure(self, bench: Bench, name: str, workload: "Workload") -> dict[str, Measure]:
        paths = self.files(bench, workload)
        timing.clear(bench.scratch)
        timing.warm(*paths)
        timing.run(timing.module(f"{__package__}.peft_merge"))  # only imports, to bring them into the page cache
        return {PEFT: timing.run(timing.module(f"{__package__}.peft_merge", *paths, bench.scratch / "merged"))}


@dataclass(frozen=True)
class TorchLoop:
    one_in: int  # of the tensors that are alike

    def files(self, bench: Bench, workload: "Workload") -> list[Path]:
        return []

    def measure(self, bench: Bench, name: str, workload: "Workload") -> dict[str, Measure]:
        timing.clear(bench.scratch)
        arguments = (name, bench.inputs.folder, int(bench.tiny), self.one_in, bench.scratch / "merged")
        measure, output = timing.run_for_output(timing.module(f"{__package__}.torch_loop", *arguments))
        spared = json.loads(output)
        note = f"scaled from {spared['share']:.0%} of the weights" + ("; writes Q8_0" if spared["widened"] else "")
        return {LOOP: Measure(measure.seconds + spared["seconds"], measure.peak_bytes, note)}
