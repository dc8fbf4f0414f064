"""Builds the costliest file for each limit of docs/limits.md, and measures the command that refuses it.

Most cases stay just inside a limit and put their fault last, since a file that is past one is refused sooner. The time
is the whole process's on the processor, so that other work on the machine hardly shows. Exits with 1 on any miss.
"""

import argparse
import json
import math
import pickle
import random
import resource
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

# Processor seconds and peak bytes. A tokenizer.json is parsed whole, and real ones need limits several times higher.
BUDGET, TOKENIZER_BUDGET = (2.0, 320e6), (12.0, 1.8e9)
MIB = 2**20
WIDE = "😀"  # one of these makes Python spend four bytes on each character of a string
SLOW = r"(.|..|...)*(.|..)*(.*)*(.*)*\3\4\3\4\d"
LAYER = "model.layers.0.self_attn.q_proj"
PAIR = {f"{LAYER}.lora_A.weight": (2, 8), f"{LAYER}.lora_B.weight": (8, 2)}

Shapes = Mapping[str, Sequence[int]]
# Changes the sound `model` and `adapter` in a folder, and may return further arguments for the command.
Builder = Callable[[Path], object]


def write_safetensors(path: Path, shapes: Shapes, metadata: Mapping[str, str] | None = None, extra: int = 0) -> None:
    header: dict[str, object] = {"__metadata__": metadata or {}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": (start, end)}
    write_header(path, json.dumps(header, separators=(",", ":"), ensure_ascii=False), end + extra)


def write_header(path: Path, header: str, data_bytes: int = 0) -> None:
    with path.open("wb") as file:
        file.truncate(file.write(sized(header)) + data_bytes)


def sized(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def gguf(folder: Path, shapes: Shapes, keys: Sequence[bytes] = (), is_cut: bool = False) -> list[str]:
    """A llama, as the model."""
    keys = [sized("general.architecture") + b"\x08\0\0\0" + sized("llama"), *keys]
    keys.append(sized("llama.attention.head_count") + struct.pack("<II", 4, 2))
    pieces, end = [struct.pack("<4sIQQ", b"GGUF", 3, len(shapes), len(keys)), *keys], 0
    for name, shape in shapes.items():
        pieces.append(sized(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], 1, end))
        end += math.ceil(math.prod(shape) / 16) * 32
    with (folder / "model.gguf").open("wb") as file:
        file.truncate(math.ceil(file.write(b"".join(pieces)) / 32) * 32 + end - 32 * is_cut)
    return ["-m", "model.gguf"]


def gguf_keys(folder: Path, keys: Sequence[bytes]) -> list[str]:
    """Sound, and refused only when the adapter is found not to fit."""
    return gguf(folder, {"blk.0.ffn_up.weight": (8, 8)}, keys)


def gguf_strings(key: str, count: int, text: str) -> bytes:
    return sized(key) + struct.pack("<IIQ", 9, 8, count) + sized(text) * count


def write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, separators=(",", ":"), ensure_ascii=False), encoding="utf-8")


def peft(folder: Path, shapes: Shapes = PAIR, **config: object) -> None:
    write_safetensors(folder / "adapter" / "adapter_model.safetensors", shapes)
    write_json(folder / "adapter" / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 2} | config)


def lone(folder: Path, shapes: Shapes, metadata: Mapping[str, str] | None = None, extra: int = 0) -> list[str]:
    write_safetensors(folder / "lone.safetensors", shapes, metadata, extra)
    return ["--lora", "lone.safetensors"]


def lone_header(folder: Path, header: str) -> list[str]:
    write_header(folder / "lone.safetensors", header)
    return ["--lora", "lone.safetensors"]


def model_config(folder: Path, filling: object) -> None:
    write_json(folder / "model" / "config.json", {"x": filling, "quantization_config": {"quant_method": "gptq"}})


def index(folder: Path, weight_map: Mapping[str, str]) -> list[str]:
    write_json(folder / "model" / "model.safetensors.index.json", {"weight_map": weight_map})
    return ["-m", "model/model.safetensors.index.json"]


def name_map(folder: Path, **fields: object) -> list[str]:
    write_safetensors(folder / "model" / "model.safetensors", {f"h.{n}.fused.weight": (64 * 64, 2) for n in range(100)})
    write_json(folder / "names.json", {"version": 1, **fields})
    return ["--name-map", "names.json"]


def large_vocabulary() -> dict[str, object]:
    """As many tokens and merges as Gemma 3 has."""
    return {"vocab": numbered(262_000, 6, 100_000, "▁"), "merges": [[f"▁{n}", "ab"] for n in range(515_000)]}


def tokenizer(folder: Path, model: object) -> list[str]:
    write_json(folder / "adapter" / "tokenizer.json", {"added_tokens": [{"id": 0, "content": WIDE}], "model": model})
    keys = [gguf_strings("tokenizer.ggml.tokens", 5000, "a")]
    return [*gguf(folder, {"blk.0.attn_q.weight": (8, 8)}, keys), "--tokenizer-from", "adapter"]


def importance(folder: Path, count: int) -> list[str]:
    entries = (struct.pack("<i512siif", 512, b"%d" % n, 1, 1, 1) for n in range(count))
    (folder / "imatrix").write_bytes(struct.pack("<i", count) + b"".join(entries)[:-1])
    return ["--imatrix", "imatrix"]


def torch_zip(folder: Path, program: bytes, members: Iterable[tuple[zipfile.ZipInfo | str, bytes]] = ()) -> list[str]:
    with zipfile.ZipFile(folder / "a.pt", "w", compresslevel=1) as archive:
        archive.writestr("a/data.pkl", b"\x80\2" + program + pickle.STOP)
        for member, content in members:
            archive.writestr(member, content, compresslevel=1)
    return ["--lora", "a.pt"]


def member(name: str, **fields: object) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry


def text(value: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()


def tensor(key: str, length: int = 1, padding: int = 0) -> bytes:
    """A vector over the first element of the storage `key`."""
    storage = b"(" + text("storage") + b"ctorch\nHalfStorage\n" + text(key) + b"tQ"
    arguments = b"K\0J" + struct.pack("<i", length) + b"\x85K\0\x85" + b"N" * padding
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + arguments + b"tR"


def many_tensors(folder: Path) -> list[str]:
    entries = b"".join(text(f"{n:0490}.lora_A.weight") + b"h\0" for n in range(14_999))
    return torch_zip(folder, tensor("0", padding=460_000) + b"q\0}(" + entries + b"u", [("a/data/0", b"00")])


def compressed(folder: Path) -> list[str]:
    weights = random.Random(0).randbytes(126 * MIB).translate(bytes(range(64)) * 4)  # compress about as weights do
    program = b"}(" + text("a") + tensor("0") + text("b") + tensor("absent") + b"u"
    return torch_zip(folder, program, [(member("a/data/0", compress_type=zipfile.ZIP_DEFLATED), weights)])


def header_configs(folder: Path) -> list[str]:
    config = {f"c{n}.lora_alpha": 1 for n in range(16)}
    patterns = {f"c{n}.alpha_pattern": {f"(a|b){k}": 1 for k in range(1000)} for n in range(16)}
    shapes = {f"c{n}.{key}": shape for n in range(16) for key, shape in PAIR.items()}
    return lone(folder, shapes, {"lora_adapter_metadata": json.dumps(config | patterns)})


def plain_paths(last: str) -> dict[str, int]:
    return {f"model.layers.{n}.mlp.experts.0.up_proj": 2 for n in range(49_999)} | {last: 2}


def numbered(count: int, width: int, value: object, start: str = "") -> dict[str, object]:
    return {f"{start}{n:0{width}}": value for n in range(count)}


def pairs(count: int) -> Shapes:
    modules = (f"model.layers.{n // 512}.mlp.experts.{n % 512}.up_proj" for n in range(count))
    return {f"{module}.lora_{side}.weight": (2, 2) for module in modules for side in "AB"}


def module(folder: Path, **shapes: Sequence[int]) -> list[str]:
    return lone(folder, {f"{LAYER}.{role}": shape for role, shape in shapes.items()})


def nested(levels: int) -> object:
    return {"a": nested(levels - 1)} if levels else 0


def sparse(path: Path) -> None:
    with path.open("wb") as file:
        file.truncate(2**33)


# The name, words that the refusal must hold, and the builder.
CASES: Sequence[tuple[str, str, Builder]] = (
    ("start-up alone", "is empty", lambda f: (f / "model" / "config.json").write_text("")),
    ("JSON: 8 GiB", "limit", lambda f: sparse(f / "model" / "config.json")),
    ("JSON: one string", "GPTQ", lambda f: model_config(f, WIDE + "a" * (16 * MIB - 99))),
    ("JSON: keys", "GPTQ", lambda f: model_config(f, numbered(549_000, 15, WIDE, WIDE))),
    ("JSON: nested objects", "GPTQ", lambda f: model_config(f, [nested(60)] * 9000)),
    ("JSON: too many values", "limit", lambda f: model_config(f, [{}] * 5_000_000)),
    ("JSON: too deep", "limit", lambda f: (f / "model" / "config.json").write_text("[" * 549_000)),
    ("index: entries", "missing", lambda f: index(f, numbered(399_000, 85, "model-00001-of-00002.safetensors"))),
    ("index: shards", "missing", lambda f: index(f, {str(n): f"{n}/" * 8 + "a" for n in range(4096)})),
    ("adapter config: fields", "does not know", lambda f: peft(f, **numbered(249_000, 55, 1, WIDE))),
    ("patterns: plain", "limit", lambda f: peft(f, rank_pattern=plain_paths("a"), alpha_pattern=plain_paths(SLOW))),
    ("patterns: compiling", "limit", lambda f: peft(f, alpha_pattern={f"{'(a|b)' * 380}{n}": 1 for n in range(999)})),
    ("patterns: unrolling", "limit", lambda f: peft(f, alpha_pattern={"(a|){16000}": 1, "a{9999}": 1})),
    ("patterns: memory", "limit", lambda f: peft(f, alpha_pattern={r"((.?){0,9999}){0,9999}\3\4\d": 1, SLOW: 1})),
    ("patterns: 16 configs", "limit", header_configs),
    ("rule", "limit", lambda _: ["--rules", f"{SLOW}=0"]),
    ("type rule", "limit", lambda _: ["--tensor-type-rules", f"{SLOW}=f32"]),
    (
        "name map: renames",
        "does not fit",
        lambda f: name_map(f, **dict.fromkeys(("substring", "prefix", "suffix"), numbered(1000, 300, "a"))),
    ),
    (
        "name map: packed modules",
        "does not fit",
        lambda f: name_map(
            f, packed={"fused": {"parts": ["a.fused", "b.fused", *numbered(62, 2, 0)], "sizes": [1] * 64}}
        ),
    ),
    ("tokenizer: a large vocabulary", "has the token", lambda f: tokenizer(f, large_vocabulary())),
    ("tokenizer: one string", "has the token", lambda f: tokenizer(f, WIDE + "a" * (96 * MIB - 199))),
    ("tokenizer: keys", "has the token", lambda f: tokenizer(f, numbered(2_499_000, 24, WIDE, WIDE))),
    ("tokenizer: too many values", "limit", lambda f: tokenizer(f, [0] * 2_500_000)),
    ("importance matrix", "cut short", lambda f: importance(f, 50_000)),
    ("zip: members", "no named", lambda f: torch_zip(f, b"}", ((f"{n:x}", b"") for n in range(41_000)))),
    (
        "zip: extra fields",
        "no named",
        lambda f: torch_zip(f, b"}", ((member(str(n), extra=b"\xff\xff\0\0" * 16_000), b"") for n in range(32))),
    ),
    ("zip: directory", "limit", lambda f: torch_zip(f, b"}", ((f"{n:060000}", b"") for n in range(999)))),
    ("zip: compressed", "lacks", compressed),
    (
        "zip: expansion",
        "expand",
        lambda f: torch_zip(f, b"}" + text("a") + tensor("0", 2**30) + b"s", [("a/data/0", b"00")]),
    ),
    ("pickle: opcodes", "opcodes", lambda f: torch_zip(f, b"}" * 500_000)),
    ("pickle: nesting", "no named", lambda f: torch_zip(f, b")" + b"\x85" * 499_000)),
    ("pickle: one string", "no named", lambda f: torch_zip(f, text(WIDE + "a" * (16 * MIB - 99)))),
    ("pickle: tensors", "cannot be merged", many_tensors),
    ("safetensors: tensors", "follow", lambda f: lone(f, numbered(200_000, 100, (1,)), extra=1)),
    ("safetensors: too many", "limit", lambda f: lone(f, numbered(400_000, 6, (0,)))),
    ("safetensors: header", "limit", lambda f: lone_header(f, "{" + " " * 33 * MIB + "}")),
    ("safetensors: metadata", "not an adapter", lambda f: lone(f, {"a": (1,)}, numbered(100_000, 300, WIDE, WIDE))),
    ("safetensors: one note", "not an adapter", lambda f: lone(f, {"a": (1,)}, {"a": WIDE + "a" * (32 * MIB - 199)})),
    ("safetensors: values", "limit", lambda f: lone_header(f, '{"a":{"shape":[' + "[]," * 10_000_000 + "0]}}")),
    ("safetensors: nesting", "limit", lambda f: lone_header(f, '{"a":' + "[" * 30 * MIB)),
    ("safetensors: name", "limit", lambda f: lone(f, {"a" * 31 * MIB: (1,)})),
    ("safetensors: dimensions", "dimensions", lambda f: lone(f, {"a": (1,) * 499_000})),
    ("GGUF: tensors", "download", lambda f: gguf(f, numbered(199_000, 80, (1,) * 16), is_cut=True)),
    ("GGUF: header", "does not fit", lambda f: gguf_keys(f, [gguf_strings("a", 8 * MIB - 99, "")])),
    (
        "GGUF: keys",
        "does not fit",
        lambda f: gguf_keys(f, [sized(k) + bytes(5) for k in numbered(99_000, 160, 0, WIDE)]),
    ),
    (
        "GGUF: values",
        "does not fit",
        lambda f: gguf_keys(f, [gguf_strings(str(n), 4000, WIDE + "a" * 12) for n in range(245)]),
    ),
    ("GGUF: long keys", "limit", lambda f: gguf_keys(f, [sized(k) + bytes(5) for k in numbered(99_000, 500, 0, WIDE)])),
    ("GGUF: too many values", "limit", lambda f: gguf_keys(f, [gguf_strings(str(n), 4000, "") for n in range(2000)])),
    ("model: empty tensor", "does not fit", lambda f: gguf(f, {"blk.1.attn_q.weight": (2**40, 0)})),
    ("model: reordered rows", "limit", lambda f: gguf(f, {"blk.1.attn_q.weight": (2**26, 1)})),
    ("model: experts", "limit", lambda f: peft(f, pairs(1)) or gguf(f, {"blk.0.ffn_up_exps.weight": (2**24, 1, 1)})),
    (
        "adapter: dotted keys",
        "limit",
        lambda f: lone(f, {f"{'a.' * 240}{n}.lora_B.weight": (2, 2) for n in range(50_000)}),
    ),
    ("adapter: rank", "limit", lambda f: module(f, lora_A=(2**24, 8), lora_B=(8, 2**24))),
    ("adapter: LoKr", "cannot be merged", lambda f: module(f, lokr_w1=(4096, 4096), lokr_w2=(4096, 4096))),
    (
        "adapter: OFT series",
        "limit",
        lambda f: peft(
            f,
            {f"{LAYER}.oft_R.weight": (1, 28)},
            peft_type="OFT",
            oft_block_size=8,
            peft_version="0.22.0",
            num_cayley_neumann_terms=2**30,
        ),
    ),
    ("adapter: 20,000 tensors for another model", "does not fit", lambda f: peft(f, pairs(10_000))),
    ("adapter: 200,000 tensors for another model", "does not fit", lambda f: peft(f, pairs(100_000))),
)


def measure(build: Builder, folder: Path) -> tuple[float, int, str]:
    (folder / "model").mkdir()
    (folder / "adapter").mkdir()
    write_safetensors(folder / "model" / "model.safetensors", {f"{LAYER}.weight": (8, 8)})
    peft(folder)
    built = build(folder)
    arguments = built if isinstance(built, list) else []
    defaults = [word for flag in (("-m", "model"), ("--lora", "adapter")) if flag[0] not in arguments for word in flag]
    launcher = [sys.executable, "-S", "-I", str(Path(__file__).resolve().parent / "speed" / "launch.py")]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [*launcher, sys.executable, "-m", "lorabake", *defaults, *arguments, "-o", "out"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, preexec_fn=confine)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return seconds, int(result.stdout.split()[-1]), result.stderr if result.returncode else "not refused"


def confine() -> None:
    """So that a limit which has been lost costs a row of the table, and not the machine."""
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starts", nargs="*", help="run only the cases whose names start so")
    starts, misses = tuple(parser.parse_args().starts) or ("",), 0
    for name, words, build in (case for case in CASES if case[0].startswith(starts)):
        with tempfile.TemporaryDirectory() as folder:
            seconds, peak, message = measure(build, Path(folder))
        is_right = message.startswith("error: ") and words in message
        most_seconds, most_bytes = TOKENIZER_BUDGET if name.startswith("tokenizer") else BUDGET
        remark = "" if seconds < most_seconds and peak < most_bytes else "too costly"
        remark = remark if is_right else f"wrong: {message[-300:]!r}"
        print(f"{name:<44} {seconds:5.2f} s {peak / 1e6:5.0f} MB  {remark}", flush=True)
        misses += bool(remark)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
