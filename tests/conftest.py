def pytest_addoption(parser):
    parser.addoption("--oracles", action="store_true", help="also compare with PyTorch, PEFT, diffusers and llama.cpp")


def pytest_ignore_collect(collection_path, config):
    """The oracles run when asked for, and then a missing package is a failure, never a skip."""
    if collection_path.name == "oracles" and not config.getoption("--oracles"):
        return True
    return None
