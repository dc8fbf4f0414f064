"""Other programs' servers, which a test starts on a loopback port of its own."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def ask(address, route, /, **fields):
    """Posts the fields as JSON, or without any, gets the route."""
    body = json.dumps(fields).encode() if fields else None
    with _DIRECT.open(f"http://{address}/{route}", body, timeout=300) as response:
        return json.load(response)


@contextmanager
def running(command, probe, environment=None):
    """The block begins once `probe` gets an answer."""
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not _answers(probe):
                assert server.poll() is None, Path(log.name).read_text()
                time.sleep(0.1)
            yield
        finally:
            server.terminate()
            server.wait()


def _answers(probe):
    with suppress(OSError):
        return bool(probe())
    return False
