import signal

OPTIONAL_SETS = ("oracles", "native", "backends", "faults", "calibrate")


def pytest_configure():
    """A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--oracles", action="store_true", help="also compare with PyTorch, PEFT, diffusers and llama.cpp")
    parser.addoption("--native", action="store_true", help="also test the C library, built in $LORABAKE_NATIVE_BUILD")
    parser.addoption("--backends", action="store_true", help="also test on devices, real or stood in for")
    parser.addoption("--faults", action="store_true", help="also fail every call to the file system in turn")
    parser.addoption("--calibrate", action="store_true", help="also run models with llama-cpp-python")


def pytest_ignore_collect(collection_path, config):
    """These sets run when asked for, and then a missing package or build is a failure, never a skip."""
    if collection_path.name in OPTIONAL_SETS and not config.getoption(f"--{collection_path.name}"):
        return True
    return None
