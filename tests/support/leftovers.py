"""What a killed run of version 0.1.0 leaves behind. Every later version must be able to clear it."""

import json
import os
import zlib


def staging_folder(home, output_name):
    """The name is empty for an output that fills the folder `home`."""
    return home / f".lorabake-{zlib.crc32(os.fsencode(output_name)):08x}.partial"


def cut_off_swap(home, output_name, names):
    """Leaves a swap of the files `names` without its last rename, that of the first. Those in `home` go to `old/`."""
    staging = staging_folder(home, output_name)
    (staging / "new").mkdir(parents=True)
    (staging / "old").mkdir()
    (staging / "lock").touch()
    journal = {}
    for name in names:
        (built := staging / "new" / name).write_text("new")
        os.utime(built, ns=(0, 1_700_000_000_123_456_700))
        journal[name] = {name: [built.stat().st_size, built.stat().st_mtime_ns]}
        if (home / name).exists():
            (home / name).rename(staging / "old" / name)
    (staging / "journal").write_text(json.dumps(journal))
    for name in names[1:]:
        (staging / "new" / name).rename(home / name)
