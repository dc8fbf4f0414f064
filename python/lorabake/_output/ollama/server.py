"""The few calls of Ollama's HTTP API that create a model. None of them makes the server download anything."""

import hashlib
import http.client
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lorabake._base.errors import LorabakeError
from lorabake._base.files import pieces
from lorabake._base.json_files import MAX_BYTES, object_or_empty
from lorabake._base.text import shortened
from lorabake._models.ollama import OllamaName, environment_value

_DEFAULT_PORT = 11434
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}  # for the addresses that only a server can use
_QUICK_SECONDS, _SLOW_SECONDS = 30, 3600  # to create a model, the server may copy it


class Server:
    """The one that `OLLAMA_HOST` names, as Ollama's own command reads that."""

    def __init__(self) -> None:
        given = environment_value("OLLAMA_HOST")
        try:
            url = urlsplit(given if "://" in given else f"//{'[::]' if given == '::' else given}")
            self._port = url.port or {"": _DEFAULT_PORT, "http": 80, "https": 443}[url.scheme]
        except (ValueError, KeyError):
            message = f"OLLAMA_HOST is {shortened(given, 120)}, which is no address. Write it as HOST:PORT."
            raise LorabakeError("invalid_argument", message) from None
        self._host = _LOOPBACK.get(url.hostname or "", url.hostname or "")
        self._root, self._is_secure = url.path.rstrip("/"), url.scheme == "https"
        self.address = f"{self._host}:{self._port}"
        self._label = f"Ollama's server at {self.address}"

    def has(self, name: OllamaName) -> bool:
        models = self._call("GET", "tags", "list its models").get("models", "")
        if not isinstance(models, list | None):
            raise LorabakeError("io_error", f"What answers at {self.address} is not Ollama. Set OLLAMA_HOST.")
        names = (str(model.get("name")) for model in models or () if isinstance(model, dict))
        return any(name.is_same(OllamaName.parse(other)) for other in names)

    def upload(self, path: Path, advance: Callable[[int], object]) -> str:
        """Returns the file's digest. `advance` takes each count of bytes: twice the file's size in all."""

        def counted() -> Iterator[bytes]:
            for piece in pieces(path):
                yield piece
                advance(len(piece))

        hashed = hashlib.sha256()
        for piece in counted():
            hashed.update(piece)
        digest, size = f"sha256:{hashed.hexdigest()}", path.stat().st_size
        if self._request("HEAD", f"blobs/{digest}")[0] == http.client.OK:
            advance(size)
        else:
            self._call("POST", f"blobs/{digest}", f"take {path.name}", counted(), size)
        return digest

    def create(self, name: OllamaName, fields: Mapping[str, Any]) -> None:
        body = json.dumps({"model": str(name), "stream": False, **fields}).encode()
        if self._call("POST", "create", f"create {name}", [body], len(body)).get("status") != "success":
            raise LorabakeError("io_error", f"{self._label} did not say that it created {name}. See its log.")

    def _call(self, method: str, route: str, purpose: str, body: Iterable[bytes] = (), size: int = 0) -> dict[str, Any]:
        status, content = self._request(method, route, body, size)
        answer = object_or_empty(content)
        if status >= http.client.MULTIPLE_CHOICES or "error" in answer:
            reason = shortened(str(answer.get("error", f"status {status}")), 400)
            raise LorabakeError("io_error", f"{self._label} did not {purpose}: {reason.rstrip('.')}.")
        return answer

    def _request(self, method: str, route: str, body: Iterable[bytes] = (), size: int = 0) -> tuple[int, bytes]:
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        try:
            with closing(kind(self._host, self._port, timeout=_SLOW_SECONDS if size else _QUICK_SECONDS)) as connection:
                connection.request(method, f"{self._root}/api/{route}", body, {"Content-Length": str(size)})
                response = connection.getresponse()
                return response.status, response.read(MAX_BYTES)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            remedy = "See its log" if size else "Start it with `ollama serve`, or give its address in OLLAMA_HOST"
            raise LorabakeError("io_error", f"{self._label} does not answer: {reason}. {remedy}.") from error
