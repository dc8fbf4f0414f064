import os

import pytest

from support.native import Build, Worker, run


@pytest.fixture(scope="session")
def build():
    folder = os.environ.get("LORABAKE_NATIVE_BUILD")
    assert folder, "Set LORABAKE_NATIVE_BUILD to a finished build of tests/native/CMakeLists.txt."
    return Build(folder)


@pytest.fixture(scope="session")
def library(build):
    worker = Worker(build)
    yield worker
    worker.close()


@pytest.fixture(scope="session")
def prefix(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", build.folder, "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved")
