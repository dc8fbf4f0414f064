"""The inputs that are read out of llama.cpp's graph, against the model as a float64 formula."""

from itertools import pairwise

import numpy as np
import pytest

from lorabake._calibrate import child
from lorabake._calibrate.activations import read_inputs
from lorabake._calibrate.llama import ModelFile
from lorabake._calibrate.recording import Recording
from lorabake._calibrate.samples import ChatFrame, Sample
from support.runnable import EXPERTS, FIRST, LAYERS, PROSE, forward, tokens_of, weights_of, write_model


def record(folder, model, samples, own=0, unseen=0, frame=None):
    """A token of the samples counts four times."""
    folder.mkdir()
    job = Recording(ModelFile(model, "it", 1), folder, list(weights_of(model)), samples, 4, own, unseen, frame, 512)
    written = child.call(job, "it")
    return read_inputs(folder), written


@pytest.mark.parametrize(("experts", "length"), [(False, 300), (True, 40)], ids=["dense, two batches", "experts"])
def test_each_matrix_gets_the_rows_that_it_multiplies(tmp_path, experts, length):
    model = write_model(tmp_path / "base.gguf", "F32", experts=experts)
    samples = [Sample([FIRST, *tokens_of(text)]) for text in (PROSE[:length], PROSE[500:520])]
    found, _ = record(tmp_path / "inputs", model, samples)
    first, second = {}, {}
    for sample, inputs in zip(samples, (first, second), strict=True):
        forward(weights_of(model), sample.tokens, inputs)
        for (name, expert), rows in inputs.items():
            if name.endswith(("attn_q.weight", "attn_k.weight", "attn_v.weight")):
                inputs[name, expert] = np.vstack([rows[0] * np.sqrt(len(sample.tokens) / 4), rows[1:]])
    assert {(name, expert) for name, stack in found.items() for expert in range(len(stack))} == first.keys()
    for name, expert in first:
        rows, expected = found[name][expert], np.concatenate([first[name, expert], second[name, expert]])
        assert rows.shape == expected.shape
        np.testing.assert_allclose(np.concatenate([rows[:7], rows[7:]]) / 2, expected, rtol=2**-8, atol=0.01)
    assert found["blk.1.attn_q.weight"][0] is found["blk.1.attn_v.weight"][0]
    assert len(list((tmp_path / "inputs").glob("*.rows"))) == (5 if experts else 4) * LAYERS + 1
    assert not experts or len(found["blk.0.ffn_down_exps.weight"]) == EXPERTS


@pytest.mark.parametrize("name", ["ffn_up_exps", "ffn_down_exps", "attn_output"])
def test_a_prompt_counts_a_quarter_of_an_answer(tmp_path, name):
    model, tokens = write_model(tmp_path / "base.gguf", "F32", experts=True), [FIRST, *tokens_of(PROSE[:30])]
    (prose, _), (dialogue, _) = (
        record(tmp_path / folder, model, [Sample(tokens, answers)])
        for folder, answers in (("prose", None), ("dialogue", [range(21, 31)]))
    )
    name = f"blk.0.{name}.weight"
    gains = [
        np.linalg.norm(ours[:], axis=1) / np.linalg.norm(whole[:], axis=1)
        for ours, whole in zip(dialogue[name], prose[name], strict=True)
    ]
    for_each_token = sum(map(len, gains)) // 31
    assert sorted(np.concatenate(gains).round(3)) == [0.5] * 21 * for_each_token + [1] * 10 * for_each_token


def test_the_first_token_of_its_own_text_counts_more_in_attention_alone(tmp_path):
    model = write_model(tmp_path / "base.gguf", "F32")
    found, _ = record(tmp_path / "inputs", model, [], own=400)
    weights = weights_of(model)
    # Four sequences of 100 tokens run side by side. A normed row has a mean square of 1, less the norm's weights.
    for name, norm, first in (("attn_v", "attn_norm", 100 / 4), ("ffn_up", "ffn_norm", 1)):
        rows = found[f"blk.1.{name}.weight"][0][:8] / weights[f"blk.1.{norm}.weight"]
        np.testing.assert_allclose((rows**2).mean(1), [first] * 4 + [1] * 4, rtol=0.01)


def test_own_text_is_seeded_and_the_unseen_part_is_not_recorded(tmp_path):
    model, frame = write_model(tmp_path / "base.gguf", "F32"), ChatFrame([FIRST, 10, 11], [12, 13])
    (found, written), (again, rewritten) = (record(tmp_path / name, model, [], 515, 600, frame) for name in "ab")
    assert {rows.shape[0] for (rows,) in found.values()} == {515}
    assert np.array_equal(found["output.weight"][0][:], again["output.weight"][0][:])
    assert written == rewritten
    assert sum(len(sample.tokens) for sample in written) == 600
    dialogue = next(sample.tokens for sample in written if sample.tokens[:3] == frame.before)
    assert (12, 13) in pairwise(dialogue[:53])
    # Tokens that are drawn from a distribution are as surprising, on average, as its entropy.
    plain = [sample.tokens for sample in written if sample.tokens[:3] != frame.before and len(sample.tokens) > 9]
    predicted = np.concatenate([forward(weights_of(model), tokens)[8:-1] for tokens in plain])
    surprise = -predicted[np.arange(len(predicted)), np.concatenate([tokens[9:] for tokens in plain])].mean()
    assert surprise == pytest.approx(-(np.exp(predicted) * predicted).sum(1).mean(), abs=0.15)
