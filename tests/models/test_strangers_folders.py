"""A stranger's files reach neither other files, through indexes and links, nor the terminal, through their text."""

import json
import shutil

import pytest

from lorabake import apply_lora
from support.command import run
from support.files import lora_pair, normal, write_gguf, write_safetensors
from support.links import needs_links
from support.merging import contents, hf_folder, hf_tensors, refusal, up_adapter

INDEX = "model.safetensors.index.json"
PROJECTION = "double_blocks.0.img_attn.proj"
HOSTILE = "\x1b]0;title\x07\x9b2J\x7f\r\u202e\nWrote $\\frac$"


@pytest.fixture
def private(tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "diary").write_text("dear diary")
    return tmp_path / "private"


@pytest.fixture
def adapter(tmp_path):
    return up_adapter(tmp_path / "style")[0]


@needs_links
@pytest.mark.parametrize("shard", ["inner/x.safetensors", ".. /x.safetensors", "a/../../x", "\\\\host\\x", "a" * 300])
def test_an_index_cannot_name_a_shard_elsewhere(tmp_path, private, adapter, shard):
    base = hf_folder(tmp_path / "base", shards=2)
    write_safetensors(private / "x.safetensors", hf_tensors())
    (base / "inner").symlink_to(private)
    (base / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(hf_tensors(), shard)}))
    assert "inside the model's folder" in refusal(tmp_path, "invalid_config", base, adapter, "out")


@needs_links
@pytest.mark.parametrize("name", ["base/notes.txt", "style/tokenizer.model", "style/chat_template.jinja"])
def test_a_link_cannot_bring_another_file_into_the_output(tmp_path, private, adapter, name):
    base = hf_folder(tmp_path / "base")
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "x"}')
    (tmp_path / name).symlink_to("../private/diary")
    assert "through a link" in refusal(tmp_path, "invalid_file", base, adapter, "out", tokenizer_from=adapter)


@needs_links
def test_a_folder_of_links_to_a_model_is_that_model(tmp_path, adapter):
    base, links = hf_folder(tmp_path / "base", shards=2), tmp_path / "links"
    links.mkdir()
    for file in base.iterdir():
        (links / file.name).symlink_to(file)
    outputs = [apply_lora(model, adapter, tmp_path / f"{model.name}-out").output for model in (base, links)]
    assert contents(outputs[0]) == contents(outputs[1])


@pytest.fixture
def pipeline(tmp_path):
    base = tmp_path / "models--org--flux" / "snapshots" / "0123"
    for name in ("transformer", "vae"):
        (base / name).mkdir(parents=True)
        (base / name / "config.json").write_text("{}")
    write_safetensors(base / "transformer" / "model.safetensors", {f"{PROJECTION}.weight": normal(0, 8, 8)})
    index = dict.fromkeys(("transformer", "vae", "extra", "../../../private", str(tmp_path / "private")), ("a", "B"))
    (base / "model_index.json").write_text(json.dumps(index))
    return base, write_safetensors(tmp_path / "ink.safetensors", lora_pair(PROJECTION, 8, 8)[0])


@needs_links
def test_a_pipeline_in_the_hubs_cache_gives_its_own_files_alone(tmp_path, private, pipeline):
    base, adapter = pipeline
    (blobs := base.parents[1] / "blobs").mkdir()
    for number, file in enumerate([path for path in base.rglob("*") if path.is_file()]):
        file.symlink_to(file.rename(blobs / str(number)))
    assert contents(apply_lora(base, adapter, tmp_path / "out").output).keys() == contents(base).keys()


@needs_links
@pytest.mark.parametrize(("link", "target"), [("extra", ""), ("vae/x", "diary"), ("transformer/x", "diary")])
def test_a_pipeline_cannot_bring_other_files_into_the_output(tmp_path, private, pipeline, link, target):
    base, adapter = pipeline
    (base / link).symlink_to(private / target)
    assert "through a link" in refusal(tmp_path, "invalid_file", base, adapter, "out")


@pytest.mark.parametrize("flags", [["-v"], ["--json"]], ids=["text", "json"])
@pytest.mark.parametrize(
    "line",
    [
        "-m model --lora ink -o out.gguf --skip-unmatched",
        "-m model --lora ink -o out.gguf",
        "-m ink --lora model -o out.gguf",
        "verify -m model --lora ink --merged copy --skip-unmatched",
        "inspect model",
        "inspect ink",
        "inspect ink -m model",
        "convert --lora ink -m model -o out.gguf --skip-unmatched",
        "layout -m model -o out.json",
    ],
)
def test_no_command_passes_control_codes_on(tmp_path, monkeypatch, line, flags):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_COLOR", "1")
    record = json.dumps({"version": 1, "adapters": [{"name": HOSTILE, "strength": HOSTILE}]})
    name = f"blk.0.{HOSTILE}"
    tensors = {f"{name}.weight": normal(0, 8, 8)}
    shutil.copy(
        write_gguf(tmp_path / "model", tensors, HOSTILE, {"general.name": HOSTILE, "lorabake.merged": record}), "copy"
    )
    notes = dict.fromkeys(("ss_sd_model_name", "trigger_words", "modelspec.title"), HOSTILE)
    factors = lora_pair(name, 8, 8)[0] | lora_pair(HOSTILE, 8, 8)[0]
    write_safetensors(tmp_path / "ink", factors, notes | {"ss_tag_frequency": json.dumps({"set": {HOSTILE: 1}})})
    outcome = run(*line.split(), *flags)
    text = outcome.out + outcome.err
    assert "0;title" in text or "-m ink" in line
    assert text.replace("\n", "").isprintable()
    assert "\nWrote $" not in text
