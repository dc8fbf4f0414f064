"""`lorabake inspect --plot`, which needs matplotlib."""

import numpy as np
from matplotlib.image import imread

from support.command import succeed
from support.files import lora_pair, write_safetensors


def test_the_bars_have_the_heights_of_the_changes(tmp_path):
    tensors = {}
    for block, alpha in enumerate([1, 4, 2]):
        module = rf"$\undefined$.{block}.x"  # not a formula
        tensors |= lora_pair(module, 8, 6)[0] | {f"{module}.alpha": np.float32(alpha)}
    succeed("inspect", write_safetensors(tmp_path / "a.safetensors", tensors), "--plot", tmp_path / "chart.png")
    red, _, blue, _ = np.moveaxis(imread(tmp_path / "chart.png"), -1, 0)
    heights = (blue - red > 0.3).sum(axis=0)
    bars = np.split(heights[heights > 0], np.flatnonzero(np.diff(np.flatnonzero(heights)) > 1) + 1)
    np.testing.assert_allclose([bar.max() / heights.max() for bar in bars], [0.25, 1, 0.5], atol=0.02)
