"""Small models and adapters for the tests of planning and writing."""

import json
import struct

import gguf
import numpy as np
import pytest

from lorabake import LorabakeError, apply_lora
from support.files import finish_gguf, lora_pair, normal, write_gguf, write_peft, write_safetensors

UP = "blk.0.ffn_up.weight"
DOWN = "blk.0.ffn_down.weight"
HF_UP = "model.layers.0.mlp.up_proj"
HF_DOWN = "model.layers.0.mlp.down_proj"
WIDTH, INNER, VOCABULARY = 256, 512, 12
TOKENS = [f"t{index}" for index in range(VOCABULARY - 2)] + ["<end>", "<turn>"]
LLAMA_METADATA = {
    "general.name": "Tiny",
    "llama.block_count": 1,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 4,
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.eos_token_id": TOKENS.index("<end>"),
    "tokenizer.chat_template": "{{ base }}",
}


def llama_tensors(up="Q4_0", down=None):
    return {
        "token_embd.weight": (normal(1, VOCABULARY, WIDTH), "Q8_0"),
        "blk.0.ffn_norm.weight": normal(2, WIDTH),
        UP: (normal(3, INNER, WIDTH), up),
        DOWN: (normal(4, WIDTH, INNER), down or up),
        "output_norm.weight": normal(5, WIDTH),
    }


def llama_gguf(path, up="Q4_0", down=None, architecture="llama", **metadata):
    return write_gguf(path, llama_tensors(up, down), architecture, LLAMA_METADATA | metadata)


def up_adapter(folder, rms=2e-4, seed=0, more=None, **config):
    """A PEFT folder of rank 4 and scale 2 on `UP`, and its change, which has about this root mean square."""
    tensors, product = lora_pair(HF_UP, INNER, WIDTH, seed=seed, deviation=(rms / 4) ** 0.5)
    return write_peft(folder, tensors | (more or {}), r=4, lora_alpha=8, **config), 2 * product


def hf_tensors(tied=False):
    return {
        "model.embed_tokens.weight": normal(1, VOCABULARY, WIDTH),
        f"{HF_DOWN}.weight": normal(4, WIDTH, INNER),
        "model.norm.weight": normal(5, WIDTH),
        **({} if tied else {"lm_head.weight": normal(6, VOCABULARY, WIDTH)}),
        f"{HF_UP}.weight": normal(3, INNER, WIDTH),
    }


def hf_folder(folder, shards=1, tied=False, tensors=None, **config):
    """The last shard holds `HF_UP`."""
    folder.mkdir(parents=True)
    tensors = tensors or hf_tensors(tied)
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "tie_word_embeddings": tied, **config}
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors, {"format": "pt"})
        return folder
    weight_map = {}
    for number, names in enumerate(np.array_split(list(tensors), shards), 1):
        file = f"model-{number:05}-of-{shards:05}.safetensors"
        write_safetensors(folder / file, {str(name): tensors[name] for name in names}, {"format": "pt"})
        weight_map |= {str(name): file for name in names}
    index = {"metadata": {"total_size": sum(t.nbytes for t in tensors.values())}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def split_gguf(folder, tensors, parts=3):
    """As llama-gguf-split writes it: the metadata in the first part only."""
    writer = gguf.GGUFWriter(folder / "split.gguf", "llama", split_max_tensors=-(-len(tensors) // parts))
    writer.add_block_count(1)
    writer.add_head_count(4)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    finish_gguf(writer)
    return sorted(folder.glob("split-*.gguf"))


def gguf_metadata(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


def safetensors_metadata(path):
    content = path.read_bytes()
    return json.loads(content[8 : 8 + struct.unpack("<Q", content[:8])[0]]).get("__metadata__", {})


def contents(folder):
    """Every file below a folder, hidden ones too, with its bytes; and every folder."""
    return {p.relative_to(folder).as_posix(): p.read_bytes() if p.is_file() else None for p in folder.rglob("*")}


def refusal(folder, code, model, adapter, output="out.gguf", **options):
    """The message of a merge that must fail with this code, and leave `folder` exactly as it was."""
    before = contents(folder)
    with pytest.raises(LorabakeError) as caught:
        apply_lora(model, adapter, folder / output, **options)
    assert caught.value.code == code, caught.value.message
    assert "\n" not in caught.value.message
    assert contents(folder) == before
    return caught.value.message


def write_dat_matrix(path, entries, calls=2):
    content = struct.pack("<i", len(entries))
    for name, values in entries.items():
        content += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), calls, values.size)
        content += (values * calls).tobytes()
    path.write_bytes(content + struct.pack("<ii4s", 10, 4, b"text"))
    return path
