"""An output that is named `ollama:NAME`. It is merged into a temporary folder, and Ollama's server takes it from there.

The model appears under its name in the server's last step, so a run that fails leaves any earlier one as it was.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorabake._base.errors import LorabakeError
from lorabake._base.remedies import Remedy, advise
from lorabake._merge.bind import Bound
from lorabake._merge.options import Options
from lorabake._merge.plan import Plan
from lorabake._merge.tensor_types import conversion_advice
from lorabake._models.files import Models, OpenedModel
from lorabake._models.ollama import OLLAMA_PREFIX, OllamaName, ollama_name, read_stored
from lorabake._models.view import MAIN_ROLE, MMPROJ_ROLE
from lorabake._output.destination import Destination, Place
from lorabake._output.ollama.server import Server
from lorabake._output.ollama.settings import plan_settings


def with_projector(model: Models) -> Models:
    """The models to open: with the projector of a base in Ollama's store, if it has one and no other is given."""
    given = model if isinstance(model, Mapping) else {MAIN_ROLE: model}
    name = ollama_name(given.get(MAIN_ROLE))
    return {MMPROJ_ROLE: given[MAIN_ROLE], **given} if name and "projector" in read_stored(name).layers else model


class OllamaOutput:
    """Making one refuses a base that Ollama cannot run, a missing server, and a name that is taken."""

    def __init__(self, name: OllamaName, models: Mapping[str, OpenedModel], options: Options) -> None:
        self.path = Path(f"{OLLAMA_PREFIX}{name}")  # for the report
        self._name, self._models, self._options = name, models, options
        self._fields: dict[str, Any] = {}
        views = [model.view for model in models.values()]
        if views[0].kind == "transformers":
            raise LorabakeError("unsupported", conversion_advice(views[0]))
        if models.keys() - {MMPROJ_ROLE} != {MAIN_ROLE} or not all(view.llama_cpp_architecture for view in views):
            problem = f"An Ollama model is made of a language model's GGUF and its projector, not of {views[-1].label}"
            raise LorabakeError("unsupported", f"{problem}. Name a file or a folder as the output.")
        if any(model.ollama and name.is_same(model.ollama.name) for model in models.values()):
            raise LorabakeError("output_exists", f"{self.path} is an input. Choose another name or tag for the output.")
        self._server = Server()
        self._check_name()

    def destination(self, folder: Path, bound: Bound) -> Destination:
        """The files to write in `folder`. A projector that no adapter changes is passed on as it is."""
        changed = {MAIN_ROLE, *(role for role, _ in bound.touched)}
        places = {role: Place("gguf", [f"{role}.gguf"]) for role in self._models if role in changed}
        return Destination(folder / self._name.model, True, places)

    def plan(self, plan: Plan) -> None:
        self._fields = plan_settings(plan.models[0])

    def create(self, destination: Destination) -> None:
        paths = {role: model.path for role, model in self._models.items()}
        paths |= {role: destination.root / place.weights[0] for role, place in destination.places.items()}
        done, total = 0, 2 * sum(path.stat().st_size for path in paths.values())
        progress = self._options.progress_of("copying")

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress:
                progress(str(self.path), done // 2, total // 2)

        files = {f"{role}.gguf": self._server.upload(path, advance) for role, path in paths.items()}
        self._check_name()
        self._server.create(self._name, {**self._fields, "files": files})

    def _check_name(self) -> None:
        if self._server.has(self._name) and not self._options.overwrite:
            problem = f"Ollama already has a model {self._name}"
            raise LorabakeError("output_exists", advise(problem, Remedy("overwrite"), "choose another name"))
