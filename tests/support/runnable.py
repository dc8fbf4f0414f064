"""A tiny llama that llama.cpp runs, and the same model as a float64 formula."""

import gguf
import numpy as np

from support.files import lora_pair, normal, read_tensors, write_gguf, write_peft

LAYERS, WIDTH, INNER, HEADS, EXPERTS, USED_EXPERTS = 2, 64, 96, 2, 4, 2
FIRST, LAST, FIRST_BYTE = 1, 2, 3  # a token is a byte, after three control tokens
VOCABULARY = FIRST_BYTE + 256
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
PROSE = "".join(f"Line-{number}:{number**3}-is-a-cube," for number in range(200))  # one token for each character


def write_model(path, type_name="Q4_0", *, experts=False, tied=False, template=TEMPLATE, architecture="llama", **more):
    shapes = dict.fromkeys(["token_embd"] if tied else ["token_embd", "output"], (VOCABULARY, WIDTH))
    tensors = {"output_norm.weight": np.ones(WIDTH, np.float32)}
    stack, suffix = ((EXPERTS,), "_exps") if experts else ((), "")
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        shapes |= {f"{block}.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
        shapes |= {f"{block}.ffn_{part}{suffix}": (*stack, INNER, WIDTH) for part in ("gate", "up")}
        shapes[f"{block}.ffn_down{suffix}"] = (*stack, WIDTH, INNER)
        tensors |= {f"{block}.{part}_norm.weight": np.ones(WIDTH, np.float32) for part in ("attn", "ffn")}
        if experts:
            tensors[f"{block}.ffn_gate_inp.weight"] = normal(len(shapes), EXPERTS, WIDTH, deviation=0.3)
    for seed, (name, shape) in enumerate(shapes.items()):
        values = normal(seed, *shape, deviation=0.1)
        floats = {"F32": np.float32, "F16": np.float16}.get(type_name)
        tensors[f"{name}.weight"] = values.astype(floats) if floats else (values, type_name)
    sizes = {"block_count": LAYERS, "context_length": 512, "embedding_length": WIDTH, "feed_forward_length": INNER}
    sizes |= {"attention.head_count": HEADS, "attention.layer_norm_rms_epsilon": 1e-5}
    sizes |= {"expert_count": EXPERTS, "expert_used_count": USED_EXPERTS} if experts else {}
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    metadata = {
        **{f"{architecture}.{key}": value for key, value in (sizes | more).items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))],
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.scores": [0.0] * VOCABULARY,
        "tokenizer.ggml.add_space_prefix": False,
        **({"tokenizer.chat_template": template} if template else {}),
    }
    return write_gguf(path, tensors, architecture, metadata)


def write_adapter(folder, deviation=0.02, *, experts=False, head=False):
    """A PEFT adapter, and its change to each stored weight."""
    modules = {"lm_head": ("output", VOCABULARY, WIDTH)} if head else {}
    for layer in range(LAYERS):
        theirs, ours = f"model.layers.{layer}", f"blk.{layer}"
        modules[f"{theirs}.self_attn.v_proj"] = (f"{ours}.attn_v", WIDTH, WIDTH)
        if not experts:
            modules[f"{theirs}.mlp.up_proj"] = (f"{ours}.ffn_up", INNER, WIDTH)
            modules[f"{theirs}.mlp.down_proj"] = (f"{ours}.ffn_down", WIDTH, INNER)
    tensors, changes = {}, {}
    for seed, (module, (name, rows, columns)) in enumerate(modules.items()):
        pair, product = lora_pair(module, rows, columns, rank=4, seed=seed, deviation=deviation)
        tensors, changes[f"{name}.weight"] = tensors | pair, 2 * product
    return write_peft(folder, tensors, r=4, lora_alpha=8), changes


def weights_of(path, changes=None):
    weights = {name: stored.values for name, stored in read_tensors(path).items()}
    weights.setdefault("output.weight", weights["token_embd.weight"])
    return {name: values + (changes or {}).get(name, 0) for name, values in weights.items()}


def tokens_of(text):
    return [FIRST_BYTE + byte for byte in text.encode()]


def forward(weights, tokens, inputs=None):
    """The log-probabilities after each token. `inputs` receives each matrix's rows, under its name and expert."""

    def product(name, rows, expert=None):
        if inputs is not None:
            inputs[f"{name}.weight", expert or 0] = rows
        return rows @ (weights[f"{name}.weight"] if expert is None else weights[f"{name}.weight"][expert]).T

    def feed_forward(block, rows, suffix="", expert=None):
        gate, up = (product(f"{block}.ffn_{part}{suffix}", rows, expert) for part in ("gate", "up"))
        return product(f"{block}.ffn_down{suffix}", gate / (1 + np.exp(-gate)) * up, expert)

    state, count, size = weights["token_embd.weight"][tokens], len(tokens), WIDTH // HEADS
    turns = np.exp(1j * np.outer(np.arange(count), 1e4 ** (-np.arange(0, size, 2) / size)))[:, None]
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        q, k, v = (product(f"{block}.attn_{part}", _normed(state)).reshape(count, HEADS, size) for part in "qkv")
        q, k = ((each.view(np.complex128) * turns).view(np.float64) for each in (q, k))
        scores = np.einsum("ihd,jhd->hij", q, k) / np.sqrt(size) + np.triu(np.full((count, count), -np.inf), 1)
        mixed = np.einsum("hij,jhd->ihd", np.exp(_log_softmax(scores)), v).reshape(count, WIDTH)
        state = state + product(f"{block}.attn_output", mixed)
        rows = _normed(state)
        if f"{block}.ffn_gate_inp.weight" not in weights:
            state = state + feed_forward(block, rows)
            continue
        votes = product(f"{block}.ffn_gate_inp", rows)
        shares = np.exp(_log_softmax(np.where(votes >= np.sort(votes)[:, [-USED_EXPERTS]], votes, -np.inf)))
        for expert, share in enumerate(shares.T):
            state[share > 0] += share[share > 0, None] * feed_forward(block, rows[share > 0], "_exps", expert)
    return _log_softmax(product("output", _normed(state)))


def divergence(live, other):
    return (np.exp(live) * (live - other)).sum(-1).mean()


def _normed(rows):
    return rows / np.sqrt((rows**2).mean(-1, keepdims=True) + 1e-5)


def _log_softmax(values):
    values = values - values.max(-1, keepdims=True)
    return values - np.log(np.exp(values).sum(-1, keepdims=True))
