"""A real Ollama server, on a loopback port and a store of its own, with its cloud features off."""

import json
import os
import subprocess
from contextlib import contextmanager
from unittest import mock

from support.llama_cpp import program
from support.loopback import ask, free_port, running


class Ollama:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {"OLLAMA_HOST": f"127.0.0.1:{free_port()}", "OLLAMA_MODELS": str(folder / "store")}
        self.environment = os.environ | self.variables | {"HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}

    def api(self, route, **fields):
        return ask(self.variables["OLLAMA_HOST"], f"api/{route}", **fields)

    def names(self):
        return {model["name"] for model in self.api("tags")["models"]}

    def command(self, *arguments):
        words = [program("ollama"), *map(str, arguments)]
        done = subprocess.run(words, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-1000:]
        return done.stdout.decode()

    def create(self, name, *sources, lines=""):
        """From files or a model's folder, by Ollama's own command. Returns the name that lorabake takes."""
        assert all(source.exists() for source in sources)  # Ollama would try to pull anything else
        (self.folder / "Modelfile").write_text("".join(f"FROM {source}\n" for source in sources) + lines)
        self.command("create", name, "-f", self.folder / "Modelfile")
        return f"ollama:{name}"

    def run(self, name, prompt):
        assert f"{name}:latest" in self.names()  # or it would be pulled
        return self.command("run", name, prompt).strip()

    def layers(self, name):
        """The files of a model, by kind."""
        store = self.folder / "store"
        (manifest,) = store.glob(f"manifests/*/library/{name}/latest")
        layers = json.loads(manifest.read_text())["layers"]
        return {
            one["mediaType"].rpartition(".")[2]: store / "blobs" / one["digest"].replace(":", "-") for one in layers
        }


@contextmanager
def serving(folder):
    """During the block, the environment names this server and its store."""
    ollama = Ollama(folder)
    server = running([program("ollama"), "serve"], lambda: ollama.api("version"), ollama.environment)
    with mock.patch.dict(os.environ, ollama.variables), server:
        yield ollama
