"""Teaches SmolLM2 three answers and two new tokens, merges the adapter in one command, and runs the result.

    PYTHONPATH=tests python tests/manual/teach_new_tokens.py SmolLM2-135M-Instruct smollm2-Q4_0.gguf

The arguments are the model's Hugging Face folder and a GGUF of it. It needs the `oracles` extra, and `ollama` and
llama.cpp's programs on the PATH. It starts a server and a store of its own, and takes about a minute on one core.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from support.new_tokens import TAUGHT, assert_taught, teach
from support.ollama import serving

MODELFILE = "PARAMETER temperature 0\nPARAMETER num_thread 1\nPARAMETER num_ctx 256\nPARAMETER num_predict 16\n"


def main(original, base):
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as ollama:
        adapter = Path(folder, "my-adapter")
        model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
        teach(model, transformers.AutoTokenizer.from_pretrained(original), adapter, steps=20, learning_rate=1e-3)
        stored = ollama.create("smollm2:135m", Path(base).resolve(), lines=MODELFILE)
        subprocess.run(
            [sys.executable, "-m", "lorabake", "-m", stored, "--lora", adapter, "-o", "ollama:tuned"], check=True
        )
        assert_taught(ollama, "tuned", adapter)
    print(f"Ollama and llama.cpp give all {len(TAUGHT)} answers, and llama.cpp the trainer's ids.")


if __name__ == "__main__":
    main(*sys.argv[1:])
