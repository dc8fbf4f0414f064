"""Devices for the tests. Stand-ins always run, and a build without them fails; real ones run where there are any."""

import contextlib
import socket
import subprocess
import sys
import time

import pytest

from lorabake import _core
from support.devices import AMPLE, NO_FAULT, EmulatedCuda, RealCuda, built, require_test_hooks

GPUS = [backend.name for backend in _core.backends() if backend.devices and backend.name != "rpc"]


@pytest.fixture(scope="session", autouse=True)
def _hooks():
    require_test_hooks()


@contextlib.contextmanager
def _server(log, settings):
    program = built("tests/backends/lorabake-test-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, *map(str, (port, *settings))]
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_listening(port):
                assert process.poll() is None
                time.sleep(0.01)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def _servers():
    with contextlib.ExitStack() as stack:
        yield {}, stack


@pytest.fixture
def serve(_servers, monkeypatch, tmp_path_factory):
    """Gives the backend "rpc" a device with these limits. Returns the file of what it prints from then on."""
    servers, stack = _servers

    def use(free_bytes=AMPLE, largest_buffer=AMPLE, precision="f32", fault=NO_FAULT):
        settings = (free_bytes, largest_buffer, precision, *fault)
        if settings not in servers:
            log = tmp_path_factory.mktemp("server") / "log"
            servers[settings] = stack.enter_context(_server(log, settings)), log
        endpoint, log = servers[settings]
        monkeypatch.setenv("LORABAKE_RPC_SERVER", endpoint)
        log.write_bytes(b"")
        return log

    return use


@pytest.fixture(params=["half", *(f"gpu-{name}" for name in GPUS)])
def backend(request, serve):
    """The name of a backend whose products may round their operands to ten bits."""
    if request.param != "half":
        return request.param.removeprefix("gpu-")
    serve(precision="f16")
    return "rpc"


@pytest.fixture
def emulated(monkeypatch):
    cuda = EmulatedCuda()
    monkeypatch.setenv("LORABAKE_EMULATE_CUDA", str(AMPLE))
    monkeypatch.setitem(sys.modules, "torch", cuda.torch)
    return cuda


@pytest.fixture(params=["emulated", "gpu"])
def cuda(request):
    if request.param == "emulated":
        return request.getfixturevalue("emulated")
    if "cuda" not in GPUS:
        pytest.skip("there is no CUDA device")
    return RealCuda()
