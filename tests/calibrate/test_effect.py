"""`verify` on a text, against the model as a float64 formula."""

import json
import shutil
from collections import namedtuple

import numpy as np
import pytest

from lorabake import LorabakeError, apply_lora, verify
from support.command import run, succeed
from support.runnable import (
    FIRST,
    FIRST_BYTE,
    LAST,
    PROSE,
    divergence,
    forward,
    tokens_of,
    weights_of,
    write_adapter,
    write_model,
)

WINDOWS = [[FIRST, *tokens_of(PROSE[start : start + 255])] for start in (0, 255)]


def predictions(weights):
    return np.concatenate([forward(weights, window) for window in WINDOWS])


def perplexity(predicted):
    following = [each[np.arange(255), window[1:]] for each, window in zip(np.split(predicted, 2), WINDOWS, strict=True)]
    return np.exp(-np.mean(following))


@pytest.mark.parametrize(("rounding", "options"), [("auto", {}), ("nearest", {}), ("auto", {"merged_type": "q8_0"})])
def test_the_figures_are_those_of_the_formula(tmp_path, model, adapted, prose, rounding, options):
    adapter, changes = adapted
    merged = apply_lora(model, adapter, tmp_path / "out.gguf", rounding=rounding, **options).output
    live, base, result = (predictions(weights_of(*each)) for each in ((model, changes), (model,), (merged,)))
    events = []
    effect = verify(model, adapter, merged, text=prose, threads=1, progress=events.append).effect
    assert (effect.tokens, effect.answers, effect.text) == (512, 0, str(prose))
    assert effect.kl_base == pytest.approx(divergence(live, base), rel=0.01)
    assert effect.kl_merged == pytest.approx(divergence(live, result), rel=0.01, abs=1e-6)
    assert effect.kept == 1 - effect.kl_merged / effect.kl_base
    assert effect.agreement == pytest.approx(np.mean(live.argmax(1) == result.argmax(1)), abs=0.02)
    found = (effect.perplexity_live, effect.perplexity_base, effect.perplexity_merged)
    assert found == pytest.approx([perplexity(each) for each in (live, base, result)], rel=1e-3)
    assert [(event.done, event.total) for event in events if event.stage == "measuring"][-1] == (3 * 512, 3 * 512)


def test_a_float_base_with_a_head_that_the_adapter_unties(tmp_path, scratch, prose):
    model = write_model(tmp_path / "base.gguf", "F32", tied=True)
    adapter, changes = write_adapter(tmp_path / "style", head=True)
    merged = apply_lora(model, adapter, tmp_path / "out.gguf").output
    effect = verify(model, adapter, merged, text=prose, threads=1).effect
    expected = divergence(predictions(weights_of(model, changes)), predictions(weights_of(model)))
    assert (effect.kl_base, effect.kept) == pytest.approx((expected, 1), rel=0.01)


def test_an_adapter_at_strength_zero_has_no_effect_to_keep(model, adapted, prose):
    assert verify(model, adapted[0], model, strength=0, text=prose, threads=1).effect.kept is None


def test_only_answers_are_scored_and_those_that_greedy_decoding_gives_are_counted(tmp_path, model):
    adapter, changes = write_adapter(tmp_path / "style", deviation=0.1)
    (template := tmp_path / "open.jinja").write_text("{% for turn in messages %}{{ turn.content }}|{% endfor %}")
    merged = apply_lora(model, adapter, tmp_path / "out.gguf", merged_type="f16", tokenizer_from=template).output
    live, base = weights_of(model, changes), weights_of(model)
    records, rows, exact_base = [], [], 0
    for question in (f"Why{number}?{chr(65 + number % 26)}" for number in range(400)):
        prompt = [FIRST, *tokens_of(f"{question}|")]
        after, before = forward(live, prompt)[-1], forward(base, prompt)[-1]
        letter = chr(max(after.argmax() - FIRST_BYTE, 0))
        if letter.isascii() and letter.isalnum() and min(np.diff(np.sort(p)[-2:])[0] for p in (after, before)) > 0.02:
            is_right = len(records) % 3 > 0
            answer = letter if is_right else chr(ord(letter) ^ 1)
            records.append({"instruction": question, "output": answer})
            rows.append((after, before, is_right))
            exact_base += before.argmax() == tokens_of(answer)[0]
    assert len(records) > 5
    (text := tmp_path / "taught.json").write_text(json.dumps(records))
    effect = verify(model, adapter, merged, text=text, threads=1).effect
    after, before, right = map(np.array, zip(*rows, strict=True))
    assert (effect.answers, effect.tokens) == (len(records), len(records))
    assert (effect.exact_live, effect.exact_merged, effect.exact_base) == (right.sum(), right.sum(), exact_base)
    assert effect.kl_base == pytest.approx(divergence(after, before), rel=0.01)


def test_every_answer_of_a_dialogue_is_scored_with_its_end(tmp_path, model, adapted):
    turns = [("user", "assistant"), ("assistant", "as"), ("user", "More?"), ("assistant", "No.")]
    (text := tmp_path / "chat.jsonl").write_text(
        json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]})
    )
    tokens, scored = [FIRST], []
    for role, content in turns:
        tokens += tokens_of(f"[{role}]")
        scored += range(len(tokens) - 1, len(tokens) + len(content)) if role == "assistant" else []
        tokens += [*tokens_of(content), LAST]
    effect = verify(model, adapted[0], model, text=text, threads=1).effect
    predicted = forward(weights_of(model), tokens)[scored, np.array(tokens)[np.array(scored) + 1]]
    assert (effect.answers, effect.tokens, effect.kept) == (2, 7, 0)
    assert effect.perplexity_base == pytest.approx(np.exp(-predicted.mean()), rel=2e-3)


def test_the_command_shows_the_effect_and_gives_it_as_json(tmp_path, model, adapted, prose):
    merged = apply_lora(model, adapted[0], tmp_path / "out.gguf", merged_type="f16").output
    arguments = ("verify", "-m", model, "--lora", adapted[0], "--merged", merged, "-t", 1)
    assert succeed(*arguments, "--json").json["effect"] is None
    assert succeed(*arguments, "--text", prose, "--json").json["effect"]["kept"] == pytest.approx(1, abs=0.002)
    shown = succeed(*arguments, "--text", prose, terminal=True)
    assert "kept, on 512 tokens of" in shown.out
    assert "1,536 tok of 1,536 tok" in shown.err


@pytest.mark.parametrize(
    ("template", "content", "code", "words"),
    [
        (None, '{"instruction": "a", "output": "b"}', "unsupported", "has no chat template"),
        ("{{ raise_exception('No.') }}", '\n{"instruction": "a", "output": "b"}', "invalid_file", "line 2: .* No"),
        ("{{ ''.__class__.__mro__ }}", '{"instruction": "a", "output": "b"}', "invalid_file", "unsafe"),
        ("{{ messages }}", '{"messages": [{"role": "user", "content": "a"}]}', "invalid_file", "only 0 tokens"),
        (None, "Hi.", "invalid_file", "only 4 tokens"),
    ],
    ids=["no template", "refusing template", "sandbox", "no answer", "tiny"],
)
def test_text_that_cannot_be_scored(tmp_path, scratch, adapted, template, content, code, words):
    model = write_model(tmp_path / "base.gguf", template=template)
    (text := tmp_path / "text").write_text(content)
    with pytest.raises(LorabakeError, match=words) as raised:
        verify(model, adapted[0], model, text=text)
    assert raised.value.code == code


def test_a_full_temporary_folder_is_found_first(model, adapted, prose, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    outcome = run("verify", "-m", model, "--lora", adapted[0], "--merged", model, "--text", prose)
    assert outcome.status == 1
    assert "more room in TMPDIR" in outcome.err
