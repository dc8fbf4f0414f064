"""The stand-ins for models that were not given, as a layout file records them."""

import json

import pytest

from lorabake._merge.layouts import build_layout
from lorabake._models.files import open_model
from support import diffusion_models
from support.language_models import gguf_model

CASES = {
    "sd3": (diffusion_models.sd3(), {"clip_l": "--clip_l", "clip_g": "--clip_g", "t5xxl": "--t5xxl"}),
    "qwen_image": (diffusion_models.qwen_image(), {"llm": "-m, in an all-in-one checkpoint"}),
    "t5encoder": (
        {"enc.blk.0.attn_q.weight": (8, 6)},
        {"clip_l": "--clip_l", "clip_g": "--clip_g", "diffusion_model": "--diffusion-model"},
    ),
    "llama": ({"blk.0.attn_v.weight": (8, 6)}, {"mmproj": "--mmproj"}),
    "clip": ({"v.blk.0.attn_v.weight": (8, 6)}, {"model": "-m"}),
}


@pytest.mark.parametrize("architecture", CASES)
def test_absent_flags_are_those_of_the_first_layout_format(tmp_path, architecture):
    shapes, expected = CASES[architecture]
    view = open_model(gguf_model(tmp_path, shapes, architecture)).view
    components = json.loads(build_layout([view]).to_json())["components"]
    assert {one["role"]: one["absent_flag"] for one in components if "absent_flag" in one} == expected
