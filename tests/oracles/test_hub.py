"""Hub ids, with the real client and a stand-in for the hub: the same result from an empty cache and a full one."""

import json
import shutil
import socket
import threading
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

from lorabake import LorabakeError, apply_lora, verify
from lorabake.cli import main
from support.files import lora_pair, normal, read_tensors, write_gguf, write_peft, write_safetensors
from support.hub_server import HubServer
from support.merging import (
    HF_UP,
    INNER,
    UP,
    WIDTH,
    contents,
    hf_folder,
    hf_tensors,
    llama_gguf,
    split_gguf,
    up_adapter,
    write_dat_matrix,
)
from support.torch_files import write_torch

SHARDS = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"}
TOKENIZER = {"config.json", "tokenizer_config.json", "chat_template.jinja"}
PEFT = {"adapter_config.json", "adapter_model.safetensors"}
SPLIT = {f"F32/tiny-F32-0000{part}-of-00002.gguf" for part in (1, 2)}
QUERY = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"


def junk(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"not needed: {name}")
    return folder


def write_models(org):
    tiny = junk(
        hf_folder(org / "tiny", shards=2), ".gitattributes", "README.md", "pytorch_model.bin", "onnx/model.onnx"
    )
    junk(tiny, "model.fp16-00001-of-00001.safetensors", "original/consolidated.00.pth", "tiny-Q8_0.gguf")
    (tiny / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    (tiny / "chat_template.jinja").write_text("{{ from_the_hub }}")
    up_adapter(tiny / "lora")
    (hf_folder(org / "mistral") / "model.safetensors").rename(org / "mistral" / "consolidated.safetensors")

    several = junk(org / "several", "README.md", "F32/README.md", "tiny-imatrix-Q2_K.gguf")
    for tag, type_name in {
        "BF16": "BF16",
        "F16": "F16",
        "Q2_K": "Q2_K",
        "Q4_K_M": "Q4_K",
        "UD-Q4_K_XL": "Q5_K",
    }.items():
        llama_gguf(several / f"tiny-{tag}.gguf", type_name)
    for part in split_gguf(several / "F32", {UP: normal(0, INNER, WIDTH), "output_norm.weight": normal(1, WIDTH)}, 2):
        part.rename(part.with_name(part.name.replace("split", "tiny-F32")))
    write_dat_matrix(several / "imatrix.dat", {UP: np.arange(1, WIDTH + 1, dtype=np.float32)})
    for tag in ("F16", "F32"):
        write_gguf(several / f"mmproj-{tag}.gguf", {"mm.0.weight": (normal(2, 8, 32), tag)}, "clip")
    llama_gguf(junk(org / "one.gguf", "README.md") / "only.gguf")
    llama_gguf(junk(org / "one", "README.md", "mmproj-F16.gguf") / "only.gguf")

    pipeline = junk(org / "pipeline", "all-in-one.safetensors", "all-in-one.ckpt", "vae_decoder/model.onnx")
    junk(pipeline, "tokenizer/vocab.json", "vae/diffusion_pytorch_model.bin", "vae/openvino_model.bin")
    stale = ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.safetensors", "openvino_model.bin")
    unet = junk(pipeline / "unet", *stale)
    (unet / "config.json").write_text(json.dumps({"_class_name": "UNet2DConditionModel"}))
    write_safetensors(unet / "diffusion_pytorch_model.safetensors", {f"{QUERY}.weight": normal(3, 16, 24)})
    components = {"unet": ["diffusers", "UNet2DConditionModel"], "vae": ["diffusers", "VAE"], "tokenizer": ["a", "B"]}
    (pipeline / "model_index.json").write_text(json.dumps(components))


def write_adapters(org):
    junk(up_adapter(org / "ink", 2e-3)[0], "optimizer.pt", "training_args.bin", "runs/events", "sample.png")
    junk(up_adapter(org / "ink" / "checkpoint-500", 2e-3, seed=1)[0], "optimizer.pt")
    up_adapter(org / "ink@refs%2Fpr%2F1", 2e-3, seed=2)
    up_adapter(org / "ink@try%2Fthis", 2e-3, seed=3)
    up_adapter(org / "run" / "checkpoint-500")
    up_adapter(org / "run" / "checkpoint-1000")
    many = junk(org / "many", "README.md")
    for seed, name in enumerate(("ink (v2).safetensors", "ink+paper [1].safetensors", "lora.pth")):
        factors = lora_pair(HF_UP, INNER, WIDTH, seed=seed)[0] | {f"{HF_UP}.alpha": np.array(2, np.float32)}
        (write_torch if name.endswith(".pth") else write_safetensors)(many / name, factors)
    write_safetensors(junk(org / "style", "sample.png") / "style.safetensors", lora_pair(f"unet.{QUERY}", 16, 24)[0])
    trained = {"model.norm.weight": hf_tensors()["model.norm.weight"] + 1}
    write_torch(up_adapter(org / "llava")[0] / "non_lora_trainables.bin", trained)
    write_safetensors(up_adapter(org / "stray")[0] / "extra.safetensors", trained)
    junk(up_adapter(org / "relora")[0], "relora/config.json", "relora/model.safetensors.large")
    renamed = write_peft(org / "renamed", lora_pair(HF_UP, INNER, WIDTH)[0], r=4, lora_alpha=16)
    shutil.copy(renamed / "adapter_model.safetensors", renamed / "other.safetensors")


@pytest.fixture(scope="module")
def org(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / "org"
    write_models(folder)
    write_adapters(folder)
    return folder


@pytest.fixture
def hub(org, tmp_path, monkeypatch):
    """The client, with an empty cache, pointed at the stand-in and unable to reach anything else."""
    server, lookup, sleep = HubServer(org.parent), socket.getaddrinfo, time.sleep
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)

    def only_the_stand_in(host, port, *arguments, **options):
        assert (host, port) == server.server_address
        return lookup(host, port, *arguments, **options)

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    monkeypatch.setattr(time, "sleep", lambda _: sleep(0))  # between the client's attempts
    monkeypatch.chdir(tmp_path)
    yield server
    server.stop()


def outcome(model, adapter, **options):
    """The name and the bytes of the output and the warnings, or the refusal."""
    try:
        report = apply_lora(model, adapter, **options)
    except LorabakeError as error:
        return error.code, error.message
    place = Path("outputs")
    place.mkdir()
    for written in {report.output, *Path().glob("*-of-*")}:
        written.rename(place / written.name)
    written = contents(place)
    shutil.rmtree(place)
    return written, report.warnings


def in_any_cache(hub, repository, *inputs, **options):
    """The outcome, and the files that were fetched for it. It must be the same after a whole download, and offline."""
    first, fetched = outcome(*inputs, **options), list(hub.sent)
    assert len(fetched) == len(set(fetched))
    name, _, revision = repository.partition("@")
    huggingface_hub.snapshot_download(name, revision=revision or None, max_workers=1)
    hub.sent.clear()
    assert outcome(*inputs, **options) == first
    constants.HF_HUB_OFFLINE = True
    assert outcome(*inputs, **options) == first
    assert not hub.sent
    return first, set(fetched)


@pytest.mark.parametrize(
    ("given", "on_disk", "needed"),
    [
        ("tiny", "tiny", {*SHARDS, *TOKENIZER, "README.md"}),
        ("tiny/model-00002-of-00002.safetensors", "tiny", {*SHARDS, *TOKENIZER, "README.md"}),
        ("tiny/model.safetensors.index.json", "tiny", {*SHARDS, *TOKENIZER, "README.md"}),
        ("mistral", "mistral", {"consolidated.safetensors", "config.json"}),
        ("one", "one/only.gguf", {"only.gguf"}),
        ("one.gguf/only.gguf", "one.gguf/only.gguf", {"only.gguf"}),
        ("several:Q4_K_M", "several/tiny-Q4_K_M.gguf", {"tiny-Q4_K_M.gguf"}),
        ("several@main:f16", "several/tiny-F16.gguf", {"tiny-F16.gguf"}),
        ("several:Q2_K", "several/tiny-Q2_K.gguf", {"tiny-Q2_K.gguf"}),
        ("several:Q4_K_XL", "several/tiny-UD-Q4_K_XL.gguf", {"tiny-UD-Q4_K_XL.gguf"}),
        ("several:F32", "several/F32", SPLIT),
        ("several/F32", "several/F32", SPLIT),
        ("several/F32/tiny-F32-00002-of-00002.gguf", "several/F32", SPLIT),
    ],
)
def test_model(hub, org, given, on_disk, needed):
    repository = f"org/{given}".replace(":", "/").replace("@", "/").split("/")[:2]
    (written, _), fetched = in_any_cache(hub, "/".join(repository), f"org/{given}", org / "ink")
    assert fetched == needed
    assert written == outcome(org / on_disk, org / "ink")[0]


@pytest.mark.parametrize(
    ("given", "repository", "needed"),
    [
        ("ink", "ink", PEFT),
        ("ink/adapter_model.safetensors", "ink", PEFT),
        ("ink/adapter_config.json", "ink", PEFT),
        ("ink/checkpoint-500/", "ink", {f"checkpoint-500/{name}" for name in PEFT}),
        ("ink@refs%2Fpr%2F1", "ink@refs/pr/1", PEFT),
        ("ink@try%2Fthis/adapter_model.safetensors", "ink@try/this", PEFT),
        ("many/ink (v2).safetensors", "many", {"ink (v2).safetensors"}),
        ("many/ink+paper [1].safetensors", "many", {"ink+paper [1].safetensors"}),
        ("many/lora.pth", "many", {"lora.pth"}),
        ("llava/adapter_model.safetensors", "llava", {*PEFT, "non_lora_trainables.bin"}),
    ],
)
def test_adapter(hub, org, given, repository, needed):
    hub_id = f"org/{given}".replace("refs%2Fpr%2F", "refs/pr/")
    _, fetched = in_any_cache(hub, f"org/{repository}", org / "mistral", hub_id, output="out")
    assert fetched == needed
    ours, theirs = (apply_lora(org / "mistral", one, name).output for one, name in ((hub_id, "a"), (org / given, "b")))
    weights = [read_tensors(folder / "consolidated.safetensors") for folder in (ours, theirs)]
    assert {name: one.data for name, one in weights[0].items()} == {name: one.data for name, one in weights[1].items()}


@pytest.mark.parametrize("given", ["stray", "relora", "renamed/other.safetensors"])
def test_what_lies_beside_an_adapter_counts_as_on_the_disk(hub, org, given):
    (code, message), _ = in_any_cache(hub, f"org/{given.split('/')[0]}", org / "mistral", f"org/{given}")
    expected_code, expected = outcome(org / "mistral", org / given)
    assert (code, message[-60:]) == (expected_code, expected[-60:])


def test_pipeline_comes_without_other_copies_of_its_weights(hub):
    (written, warnings), fetched = in_any_cache(hub, "org/pipeline", "org/pipeline", "org/style")
    needed = {"model_index.json", "unet/config.json", "unet/diffusion_pytorch_model.safetensors"}
    needed |= {"tokenizer/vocab.json", "vae/diffusion_pytorch_model.bin"}
    assert fetched == {*needed, "style.safetensors"}
    assert {name for name, content in written.items() if content} == {f"pipeline-style/{name}" for name in needed}
    assert not warnings


@pytest.mark.parametrize(
    ("option", "given", "needed"),
    [
        ("tokenizer_from", "tiny", TOKENIZER),
        ("tokenizer_from", "tiny/tokenizer_config.json", TOKENIZER),
        ("tokenizer_from", "tiny/chat_template.jinja", {"chat_template.jinja"}),
        ("imatrix", "several/imatrix.dat", {"imatrix.dat"}),
    ],
)
def test_other_input(hub, org, option, given, needed):
    inputs = org / "several" / "tiny-Q4_K_M.gguf", org / "ink"
    (written, _), fetched = in_any_cache(hub, f"org/{given.split('/')[0]}", *inputs, **{option: f"org/{given}"})
    assert fetched == needed
    assert written == outcome(*inputs, **{option: org / given})[0] != outcome(*inputs)[0]


def test_projector_by_its_tag(hub, org):
    models = {"model": "org/several:Q4_K_M", "mmproj": "org/several:F16"}
    assert in_any_cache(hub, "org/several", models, org / "ink")[1] == {"tiny-Q4_K_M.gguf", "mmproj-F16.gguf"}


@pytest.mark.parametrize(
    ("role", "given", "code", "words", "way_out"),
    [
        ("model", "several", "invalid_file", "tiny-F16.gguf", "org/several:Q4_K_M"),
        ("model", "several:Q4_K", "not_found", "tiny-Q4_K_M.gguf", None),
        ("model", "several/tiny-Q4_KM.gguf", "not_found", "The nearest is tiny-Q4_K_M.gguf", None),
        ("adapter", "many", "invalid_file", "ink (v2).safetensors", None),
        ("adapter", "run", "invalid_file", "checkpoint-500", "org/run/checkpoint-1000"),
        ("adapter", "tiny", "invalid_file", "whole model", None),
    ],
)
def test_choice_is_refused_before_anything_is_fetched(hub, org, role, given, code, words, way_out):
    inputs = {"model": org / "one" / "only.gguf", "adapter": org / "ink"}
    repository = f"org/{given.replace(':', '/').split('/')[0]}"
    refused, fetched = in_any_cache(hub, repository, *(inputs | {role: f"org/{given}"}).values())
    assert (refused[0], fetched) == (code, set())
    assert words in refused[1]
    if way_out:
        assert way_out in refused[1]
        assert apply_lora(*(inputs | {role: way_out}).values()).tensors


@pytest.mark.parametrize(
    ("given", "trouble", "code", "words"),
    [
        ("org/onne", None, "not_found", "has no repository org/onne"),
        ("org/one@v2", None, "not_found", "no branch, tag or commit v2"),
        ("org/one", lambda hub: hub.gated.add("org/one"), "io_error", "org/one is gated. Accept its terms"),
        ("org/one", HubServer.stop, "io_error", "the connection to the hub failed"),
        ("org/one", lambda hub: hub.cut.add("only.gguf"), "io_error", "the connection to the hub failed"),
        ("org/one", lambda hub: setattr(hub, "status", 503), "io_error", "503 Service Unavailable. Try again later"),
        ("org/one", lambda _: setattr(constants, "HF_HUB_OFFLINE", True), "io_error", "HF_HUB_OFFLINE is set"),
    ],
    ids=["name", "revision", "gated", "no connection", "connection cut", "server", "offline"],
)
@pytest.mark.parametrize("progress", [None, lambda _: None], ids=["", "with progress"])
def test_failure_says_what_it_is(hub, org, given, trouble, code, words, progress):
    if trouble:
        trouble(hub)
    found, message = outcome(given, org / "ink", progress=progress)
    assert (found, words in message) == (code, True), message


def test_cache_serves_when_the_connection_is_lost(hub):
    expected = outcome("org/several:Q4_K_M", "org/ink")
    hub.stop()
    assert outcome("org/several:Q4_K_M", "org/ink") == expected
    assert "holds several models" in outcome("org/several", "org/ink")[1]
    assert "connection" in outcome("org/several:Q2_K", "org/ink")[1]


def test_cached_file_is_not_taken_for_the_only_one_without_the_list(hub, org):
    huggingface_hub.hf_hub_download("org/several", "tiny-Q2_K.gguf")
    hub.stop()
    code, message = outcome("org/several", org / "ink")
    assert (code, message.endswith("as in org/several/tiny-Q2_K.gguf.")) == ("io_error", True)
    assert apply_lora("org/several/tiny-Q2_K.gguf", org / "ink").tensors


@pytest.mark.parametrize("has_symbolic_links", [True, False])
@pytest.mark.parametrize("is_writable", [True, False])
def test_other_kinds_of_cache(hub, org, monkeypatch, has_symbolic_links, is_writable):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not has_symbolic_links)
    snapshot = Path(huggingface_hub.snapshot_download("org/tiny", max_workers=1))
    assert (snapshot / "config.json").is_symlink() == has_symbolic_links
    if not is_writable:
        (snapshot.parents[1] / "lorabake").touch()  # permissions would not stop the superuser
    assert outcome("org/tiny", org / "ink") == (outcome(org / "tiny", org / "ink")[0], [])
    assert not huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_progress_comes_on_the_calling_thread_and_can_cancel(hub, org):
    def cancel(event):
        raise OSError(event.tensor)

    with pytest.raises(OSError, match="only"):
        apply_lora("org/one", org / "ink", progress=cancel)
    events = []
    apply_lora("org/several:F32", org / "ink", progress=lambda event: events.append((event, threading.get_ident())))
    assert {thread for _, thread in events} == {threading.get_ident()}
    downloads = [event for event, _ in events if event.stage == "downloading"]
    total = sum((org / "several" / name).stat().st_size for name in SPLIT)
    assert {(event.tensor, event.total) for event in downloads} == {(name, total) for name in SPLIT}
    counts = [event.done for event in downloads]
    assert (counts[0], counts[-1], counts) == (0, total, sorted(counts))


@pytest.mark.parametrize(
    ("given", "field"), [("one", "model"), ("several:F32", "model"), ("tiny", "model"), ("ink", "adapter")]
)
def test_inspect_with_events(hub, capfd, given, field):
    assert main(["inspect", f"org/{given}", "--events"]) == 0
    output = capfd.readouterr()
    events = [json.loads(line) for line in output.out.splitlines()]
    assert (events[0]["stage"], events[-1]["report"]["kind"], output.err) == ("downloading", field, "")


@pytest.mark.parametrize(("model", "adapter"), [("tiny", "ink"), ("pipeline", "style")])
def test_verify_a_merge_that_was_uploaded(hub, org, model, adapter):
    apply_lora(org / model, org / adapter, org / f"{model}-merged")
    result = verify(f"org/{model}", f"org/{adapter}", f"org/{model}-merged")
    assert (result.ok, result.adapters[0].verdict) == (True, "present")
