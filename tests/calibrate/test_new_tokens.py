"""Calibration and the effect of an adapter that adds a token, against the model as a float64 formula."""

import hashlib
import json

import numpy as np
import pytest

from lorabake import apply_lora, verify
from support.files import lora_pair, normal, write_peft
from support.merging import gguf_metadata
from support.runnable import (
    FIRST,
    INNER,
    PROSE,
    VOCABULARY,
    WIDTH,
    divergence,
    forward,
    tokens_of,
    weights_of,
    write_model,
)

TEXT = PROSE[:210].replace(",", "<new>")


def test_the_text_is_read_with_the_new_token(tmp_path, scratch):
    model, text = write_model(tmp_path / "base.gguf", tied=True), tmp_path / "text.txt"
    tensors, product = lora_pair("model.layers.0.mlp.up_proj", INNER, WIDTH, deviation=0.05)
    row = tensors["model.embed_tokens.token_adapter.trainable_tokens_delta"] = normal(5, 1, WIDTH, deviation=0.1)
    adapter = write_peft(tmp_path / "style", tensors, r=4, lora_alpha=8, trainable_token_indices=[VOCABULARY])
    (adapter / "added_tokens.json").write_text(json.dumps({"<new>": VOCABULARY}))
    text.write_text(TEXT)
    tokens = [FIRST, *(token for part in TEXT.split("<new>") for token in (*tokens_of(part), VOCABULARY))][:-1]

    report = apply_lora(model, adapter, tmp_path / "out.gguf", calibrate=text, calibrate_tokens=256, threads=1)
    assert report.effect.kept is not None
    assert calibrated_on(report.output) == hashlib.sha256(json.dumps([tokens]).encode()).hexdigest()

    merged, base, live = (
        weights_of(report.output),
        weights_of(model),
        weights_of(model, {"blk.0.ffn_up.weight": 2 * product}),
    )
    for name in ("token_embd.weight", "output.weight"):
        live[name], base[name] = np.concatenate([live[name], row]), merged[name]
    effect = verify(model, adapter, report.output, text=text, threads=1).effect
    assert effect.tokens == len(tokens)
    for found, weights in ((effect.kl_base, base), (effect.kl_merged, merged)):
        assert found == pytest.approx(divergence(forward(live, tokens), forward(weights, tokens)), rel=0.01)


def calibrated_on(path):
    return json.loads(gguf_metadata(path)["lorabake.merged"])["adapters"][0]["calibration"]["text"]
