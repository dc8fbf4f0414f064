"""The llama.cpp programs that make the bases, the importance matrices and the float route."""

import ctypes
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

IMATRIX_CHUNKS, CONTEXT = 16, 256


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    source: Path
    threads: int

    def convert(self, model_folder: Path, output: Path) -> None:
        converter = self.source / "convert_hf_to_gguf.py"
        _run(sys.executable, converter, model_folder, "--outtype", "f16", "--outfile", output)

    def quantize(self, model: Path, type_name: str, output: Path, imatrix: Path | None = None) -> None:
        """Unless a mix is named, every linear layer gets the one type, so that a cell measures that type alone."""
        options = ["--token-embedding-type", "q8_0"]
        options += ["--pure"] if type_name in gguf.GGMLQuantizationType.__members__ else []
        options += ["--imatrix", imatrix] if imatrix else []
        _run(self.programs / "llama-quantize", *options, model, output, type_name, self.threads)

    def quantize_array(self, weight: np.ndarray, stored: gguf.GGMLQuantizationType) -> np.ndarray:
        """ggml's own quantizer, for a model that llama-quantize does not know."""
        folders = (self.programs, self.programs.parent / "lib")
        libraries = [path for folder in folders for path in sorted(folder.glob("libggml-base.*"))]
        if not libraries:
            raise RuntimeError(f"no libggml-base beside {self.programs}: use a shared build")
        blocks = np.zeros(gguf.quant_shape_to_byte_shape(weight.shape, stored), np.uint8)
        sizes = [ctypes.c_int64(size) for size in (0, *weight.shape)]
        quantize = ctypes.CDLL(str(libraries[0])).ggml_quantize_chunk
        quantize(int(stored), weight.ctypes, blocks.ctypes, *sizes, None)
        return blocks

    def imatrix(self, model: Path, text: Path, output: Path) -> None:
        options = ["-c", CONTEXT, "--chunks", IMATRIX_CHUNKS, "-t", self.threads, "--no-ppl", "--parse-special"]
        _run(self.programs / "llama-imatrix", "-m", model, "-f", text, "-o", output, *options)


def _run(*command: object) -> None:
    result = subprocess.run([str(part) for part in command], capture_output=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr.decode(errors='replace')}")
