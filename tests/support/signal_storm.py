"""Sends real signals at random moments of `apply_in_place` and `Switcher.set`, and checks what each leaves.

`storm` starts this module as a process, whose timer raises SIGALRM. Half of the runs get further signals close behind
the first, which meet its clean-up.
"""

import faulthandler
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np

from lorabake import Switcher, apply_in_place
from support.files import normal, write_safetensors
from support.resident import bytes_of, pairs

SHAPE = (96, 512)
_SECONDS_FOR_A_RUN = 60  # against hangs


def storm(folder, entry, count):
    """How often each outcome occurred, among `count` runs of `entry` that a signal cut short."""
    search = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": search, "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", __name__, folder, entry, str(count)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _interrupt(_number, frame):
    """Raises only below the package's own frames, so that the checks are not cut short."""
    while frame and not frame.f_globals["__name__"].startswith("lorabake."):
        frame = frame.f_back
    if frame:
        raise KeyboardInterrupt


class Storm:
    def __init__(self, folder):
        self.folder, self.random, self.seconds = folder, random.Random(0), 0.005
        self.base = {f"{name}.weight": normal(seed, *SHAPE).astype(np.float16) for seed, name in enumerate("abcd")}
        self.weights = {name: values.copy() for name, values in self.base.items()}
        self.adapters = [
            pairs(folder / f"{modules}.safetensors", dict.fromkeys(modules, SHAPE), seed)[0]
            for seed, modules in enumerate(("abc", "bcd"))
        ]
        self.expected = {(): bytes_of(self.base)}
        for adapter in self.adapters:
            apply_in_place(self.weights, adapter)
            self.expected[adapter,] = bytes_of(self.weights)
            self.reset()

    def reset(self):
        for name, values in self.base.items():
            self.weights[name][:] = values

    def is_interrupted(self, call):
        """The range of the delays follows the time that a whole call takes, whatever the machine."""
        faulthandler.dump_traceback_later(_SECONDS_FOR_A_RUN, exit=True)
        delay, interval = (
            self.random.uniform(1e-5, self.seconds),
            self.random.choice([0, self.random.uniform(2e-4, 1e-3)]),
        )
        signal.setitimer(signal.ITIMER_REAL, delay, interval)
        try:
            call()
        except KeyboardInterrupt:
            self.seconds *= 1.02
            return True
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        self.seconds *= 0.93
        return False

    def check(self, reported):
        for _ in range(2):  # a thread that was still writing would show the second time
            assert bytes_of(self.weights) == self.expected[reported], f"the weights do not hold {reported}"
            time.sleep(0.001)
        assert threading.active_count() == 1

    def in_place(self):
        while True:
            adapter, told = self.random.choice(self.adapters), []
            was_cut = self.is_interrupted(
                lambda: apply_in_place(self.weights, adapter, threads=2, on_merged=lambda: told.append(adapter))  # noqa: B023
            )
            self.check(tuple(told))
            assert was_cut or told
            self.reset()
            if was_cut:
                yield "merged" if told else "base"

    def switch(self, base=None):
        switcher = Switcher(self.weights, base=base, threads=2)
        while True:
            before = tuple(adapter.source for adapter in switcher.adapters)
            wanted = self.random.choice([each for each in self.expected if each != before])
            was_cut = self.is_interrupted(lambda: switcher.set(wanted))  # noqa: B023
            self.check(after := tuple(adapter.source for adapter in switcher.adapters))
            assert after in ((before, wanted, ()) if was_cut else (wanted,))
            if was_cut:
                yield "as before" if after == before else "switched" if after == wanted else "base"

    def switch_from_file(self):
        return self.switch(write_safetensors(self.folder / "base.safetensors", self.base))


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, _interrupt)
    outcomes = getattr(Storm(Path(sys.argv[1])), sys.argv[2])()
    print(json.dumps(Counter(next(outcomes) for _ in range(int(sys.argv[3])))))
