"""From a trainer's folder to a model that Ollama and llama.cpp run, with a real server."""

import json

import pytest
import transformers

from lorabake import LorabakeError, apply_lora, verify
from support import tiny_transformers
from support.command import succeed
from support.converter import convert_model
from support.files import lora_pair, normal, read_tensors, write_gguf, write_peft
from support.manual import blocks, commands
from support.merging import gguf_metadata
from support.new_tokens import PRE_TOKENIZER, assert_taught, byte_level_tokenizer, teach
from support.ollama import serving

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MODELFILE = '''TEMPLATE """{{ .System }}<|im_start|>user
{{ .Prompt }}<|im_end|>
<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
PARAMETER temperature 0
PARAMETER num_thread 1
PARAMETER num_predict 16
LICENSE """Free to use."""
'''
WIDTH = 64


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="module")
def trained(tmp_path_factory, ollama):
    """A folder with the base's GGUF, which Ollama has as `base`, and the adapter `my-adapter`."""
    folder, tokenizer = tmp_path_factory.mktemp("trained"), byte_level_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "hidden_size": WIDTH, "intermediate_size": 96, "head_dim": 16}
    fields = {**sizes, "max_position_embeddings": 256, "tie_word_embeddings": True, "pad_token_id": None}
    model = tiny_transformers.build("LlamaForCausalLM", **tiny_transformers.DECODER | fields)
    for name, parameter in model.named_parameters():
        parameter.data += "norm" in name
    tokenizer.chat_template = CHATML
    for part in (model, tokenizer):
        part.save_pretrained(folder / "base")
    base = convert_model(folder / "base", folder / "base.gguf", with_vocabulary=True, stubs=PRE_TOKENIZER)
    ollama.create("base", base, lines=MODELFILE)
    teach(model, tokenizer, folder / "my-adapter", steps=60, learning_rate=1e-2)
    return folder


@pytest.fixture
def plain(tmp_path):
    return write_peft(tmp_path / "plain", lora_pair("model.layers.0.mlp.up_proj", 96, WIDTH)[0], r=4, lora_alpha=8)


def settings(ollama, name):
    return {kind: path.read_text() for kind, path in ollama.layers(name).items() if kind not in ("model", "projector")}


def test_the_readmes_command_gives_the_taught_answers(ollama, trained, monkeypatch):
    monkeypatch.chdir(trained)
    merge, run = next(commands(block) for block in blocks("README.md") if "ollama:" in block.text)
    ollama.command("cp", "base", merge[2].removeprefix("ollama:"))
    assert "Wrote ollama:tuned:latest" in succeed(*merge[1:]).out
    assert run == ["ollama", "run", "tuned"]
    assert_taught(ollama, "tuned", trained / "my-adapter")
    assert json.loads(settings(ollama, "tuned")["params"]) == json.loads(settings(ollama, "base")["params"]) | {
        "stop": ["<|end|>"]
    }
    assert verify("ollama:base", trained / "my-adapter", "ollama:tuned").problems == []
    assert json.loads(succeed("inspect", "ollama:Tuned", "--json").out)["merged"][0]["name"] == "my-adapter"


def test_the_settings_and_the_projector_are_the_bases(ollama, trained, plain, tmp_path):
    query = "v.blk.0.attn_q.weight"
    metadata = {"general.type": "mmproj", "clip.projector_type": "gemma3", "clip.vision.block_count": 1}
    projector = write_gguf(tmp_path / "mmproj.gguf", {query: normal(0, 8, 8)}, "clip", metadata)
    lines = f"{MODELFILE}SYSTEM Be brief.\nMESSAGE user Hello\nRENDERER qwen3-coder\nPARSER qwen3-coder\n"
    base = ollama.create("seeing", trained / "base.gguf", projector, lines=lines)
    assert apply_lora(base, plain, "ollama:seeing-plain").warnings == []
    assert settings(ollama, "seeing-plain") == settings(ollama, "seeing")
    assert settings(ollama, "seeing").keys() == {"template", "system", "params", "license", "messages"}
    assert "RENDERER qwen3-coder\nPARSER qwen3-coder" in ollama.command("show", "seeing-plain", "--modelfile")
    assert ollama.layers("seeing-plain")["projector"] == ollama.layers("seeing")["projector"]
    as_file = apply_lora(base, plain, tmp_path / "plain.gguf").output
    assert read_tensors(ollama.layers("seeing-plain")["model"])["blk.0.ffn_up.weight"].data == (
        read_tensors(as_file)["blk.0.ffn_up.weight"].data
    )

    pair, product = lora_pair("vision_tower.encoder.layers.0.self_attn.q_proj", 8, 8)
    apply_lora(base, write_peft(tmp_path / "tower", pair, r=4, lora_alpha=8), "ollama:seeing-tower")
    merged = read_tensors(ollama.layers("seeing-tower")["projector"])[query].values
    assert merged == pytest.approx(normal(0, 8, 8) + 2 * product, abs=1e-7)


def test_a_name_is_taken_only_by_force(ollama, trained, plain):
    def refusal(output, **options):
        with pytest.raises(LorabakeError) as caught:
            apply_lora("ollama:base", plain, output, **options)
        assert caught.value.code == "output_exists"
        return caught.value.message

    assert str(apply_lora("ollama:base", plain, "ollama:me/once:v1", dry_run=True).output) == "ollama:me/once:v1"
    assert "me/once:v1" not in ollama.names()
    events = []
    apply_lora("ollama:base", plain, "ollama:me/once:v1", progress=events.append)
    assert (events[-1].stage, events[-1].done) == ("copying", events[-1].total)
    for dry_run in (False, True):
        assert "overwrite=True" in refusal("ollama:me/ONCE:v1", dry_run=dry_run)
    assert "is an input" in refusal("ollama:base:latest", overwrite=True)
    apply_lora("ollama:base", plain, "ollama:me/once:v1", strength=2, overwrite=True)
    assert json.loads(succeed("inspect", "ollama:me/once:v1", "--json").out)["merged"][0]["strength"] == 2


SYSTEM_FIRST = "{% if messages[0].role != 'system' %}[S]Be \"kind\" {{ '{{' }}\\ é{% endif %}"
TEMPLATES = {
    "ChatML with a default system prompt": SYSTEM_FIRST + CHATML,
    "words": "{% for m in messages %}### {{ m.role | title }}:\n{{ m.content | trim }}\n\n{% endfor %}### Assistant:\n",
    "an end token": "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}[assistant]",
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_ollama_writes_the_prompts_that_transformers_does(ollama, trained, plain, template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "base")
    tokenizer.chat_template = TEMPLATES[template]
    tokenizer.save_pretrained(plain)
    report = apply_lora(trained / "base.gguf", plain, "ollama:prompts", overwrite=True)
    assert "made from the chat template" in report.warnings[-1]
    turns = [{"role": role, "content": f"{role} text"} for role in ("system", "user", "assistant", "user")]
    for messages in (turns[1:2], turns[1:], turns[:2], turns):
        answer = ollama.api("chat", model="prompts", messages=messages, stream=False, _debug_render_only=True)
        expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert answer["_debug_info"]["rendered_template"] == expected


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"), "keeps the template"),
        (CHATML.replace("{{ m.role }}", "{{ loop.index }}"), "set TEMPLATE in a Modelfile"),
        ("{{ 'x' * 2**40 }}", "set TEMPLATE in a Modelfile"),
    ],
)
def test_the_bases_template_stays_if_it_is_equal_or_none_can_be_made(ollama, trained, plain, template, words):
    (plain / "chat_template.jinja").write_text(template)
    assert words in apply_lora("ollama:base", plain, "ollama:kept", overwrite=True).warnings[-1]
    assert settings(ollama, "kept") == settings(ollama, "base")
    assert gguf_metadata(ollama.layers("kept")["model"])["tokenizer.chat_template"] == template
