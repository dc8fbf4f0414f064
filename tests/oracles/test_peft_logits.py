"""For each PEFT feature, transformers loads our output, and its logits are those of the unmerged PEFT model."""

from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
from peft import IA3Config, LoHaConfig, LoKrConfig, LoraConfig, OFTConfig, TrainableTokensConfig
from peft.tuners.lora.config import MontecloraConfig, VeloraConfig
from safetensors.torch import load_file, save_file

import lorabake

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.tensor([[3, 40, 7, 21, 3, 11, 45, 2, 30, 17]])
SIZES = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 40}
GPT2 = {"vocab_size": 48, "n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 1}
ROUTING = {"num_experts_per_tok": 2, "num_local_experts": 3}
MODELS = {
    "llama": ("llama", DECODER | {"attention_bias": True, "tie_word_embeddings": False}),
    "tied": ("llama", DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", GPT2),
    "qwen3_moe": ("qwen3_moe", DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
    "square_moe": ("qwen3_moe", DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "mixtral": ("mixtral", DECODER | ROUTING),
    "gpt_oss": ("gpt_oss", DECODER | ROUTING | {"intermediate_size": 32}),
    "llama4": ("llama4_text", DECODER | ROUTING | {"intermediate_size": 32, "intermediate_size_mlp": 32}),
}
ATTENTION = ["q_proj", "v_proj"]
STACKS = ["experts.down_proj", "experts.gate_up_proj"]


def lora(target_modules=ATTENTION, **options):
    return LoraConfig(r=4, lora_alpha=6, target_modules=target_modules, **options)


def oft(**options):
    return OFTConfig(oft_block_size=8, target_modules=["v_proj", "down_proj"], **options)


CASES = {
    "all linear": ("llama", lora("all-linear")),
    "rsLoRA": ("llama", lora(use_rslora=True)),
    "patterns": ("llama", lora(rank_pattern={r"0\..*v_proj": 2}, alpha_pattern={"^model.layers.1.*": 1, "v_proj": 9})),
    "DoRA": ("llama", lora("all-linear", use_dora=True)),
    "all biases": ("llama", lora(bias="all")),
    "own biases and lora_bias": ("llama", lora(bias="lora_only", lora_bias=True)),
    "saved modules": ("llama", lora(modules_to_save=["lm_head", "input_layernorm", "mlp"])),
    "VeLoRA": ("llama", lora(velora_config=VeloraConfig())),
    "MonteCLoRA": ("llama", lora(monteclora_config=MontecloraConfig())),
    "embedding": ("llama", lora(["embed_tokens", "lm_head"])),
    "embedding DoRA": ("llama", lora(["embed_tokens"], use_dora=True)),
    "tokens": ("llama", lora(trainable_token_indices=[40, 3])),
    "tokens of both tables": ("llama", lora(trainable_token_indices={"embed_tokens": [40, 3], "lm_head": [5]})),
    "tokens alone": ("tied", TrainableTokensConfig(token_indices=[40, 3], target_modules=["embed_tokens"])),
    "tied, tokens": ("tied", lora(trainable_token_indices=[40, 3])),
    "tied, other tokens": ("tied", lora(trainable_token_indices={"embed_tokens": [40, 3], "lm_head": [5]})),
    "tied, head's tokens": ("tied", lora(trainable_token_indices={"lm_head": [5]})),
    "tied, embedding": ("tied", lora(["embed_tokens"])),
    "tied, head": ("tied", lora(["lm_head"])),
    "tied, head and tokens": ("tied", lora(["lm_head"], trainable_token_indices=[40, 3])),
    "tied, both": ("tied", lora(["embed_tokens", "lm_head"])),
    "tied, one delta": ("tied", lora(["embed_tokens"], ensure_weight_tying=True)),
    "tied, one DoRA": ("tied", lora(["embed_tokens"], ensure_weight_tying=True, use_dora=True)),
    "tied, saved embedding": ("tied", lora(modules_to_save=["embed_tokens"])),
    "tied, saved head": ("tied", lora(modules_to_save=["lm_head"])),
    "tied, saved both": ("tied", lora(modules_to_save=["embed_tokens", "lm_head"])),
    "tied, saved as one": ("tied", lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "in-out": ("gpt2", lora("all-linear")),
    "in-out DoRA": ("gpt2", lora("all-linear", use_dora=True)),
    "in-out, mixed": ("gpt2", lora(["c_proj", "lm_head", "wte", "wpe"])),
    "in-out, saved": ("gpt2", lora(["c_fc"], modules_to_save=["attn.c_proj", "c_attn"])),
    "in-out parameter": ("gpt2", lora([], target_parameters=["c_proj.weight"])),
    "in-out IA3": ("gpt2", IA3Config(target_modules=["c_attn", "c_proj"], feedforward_modules=["c_proj"])),
    "experts": ("qwen3_moe", lora(target_parameters=STACKS, alpha_pattern={"down_proj": 2})),
    "experts by their old names": ("qwen3_moe", lora(["gate_proj", "up_proj", "down_proj", "gate", "q_proj"])),
    "experts, saved": ("qwen3_moe", lora(modules_to_save=["experts"])),
    "experts, square": ("square_moe", lora([], target_parameters=STACKS[:1])),
    "experts of Mixtral": ("mixtral", lora(target_parameters=STACKS, use_rslora=True)),
    "experts of gpt-oss": ("gpt_oss", lora(target_parameters=STACKS)),
    "experts of gpt-oss, square": ("gpt_oss", lora([], target_parameters=STACKS[:1])),
    "experts of gpt-oss, saved": ("gpt_oss", lora(modules_to_save=["experts"])),
    "experts of Llama 4": ("llama4", lora(target_parameters=STACKS)),
    "experts of Llama 4, square": ("llama4", lora([], target_parameters=STACKS[:1])),
    "LoHa": ("llama", LoHaConfig(r=4, alpha=6, target_modules="all-linear", alpha_pattern={"v_proj": 20})),
    "LoKr": ("llama", LoKrConfig(r=1, alpha=3, target_modules="all-linear", decompose_both=True)),
    "LoKr, whole": ("llama", LoKrConfig(r=16, alpha=6, target_modules="all-linear")),
    "IA3": ("llama", IA3Config(target_modules=["v_proj", "o_proj", "down_proj"], feedforward_modules=["o_proj"])),
    "OFT": ("llama", oft()),
    "OFT, exact": ("llama", oft(use_cayley_neumann=False)),
    "OFT, shared block": ("llama", oft(block_share=True)),
    **{f"OFT, {terms} terms": ("llama", oft(num_cayley_neumann_terms=terms)) for terms in (2, 3, 4, 7)},
}


def disturb(parameters, deviation):
    """Stands in for training."""
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(deviation * torch.randn_like(parameter))


@pytest.fixture(scope="module")
def base_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")

    def make(name):
        if not (root / name).exists():
            torch.manual_seed(0)
            model_type, sizes = MODELS[name]
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(model_type, **sizes)
            )
            disturb(model.parameters(), 0.1)
            model.save_pretrained(root / name)
        return root / name

    return make


def check_logits(base, config, tmp_path, kind="CausalLM", *, prepare=None, deviation=0.1, load=None, **saving):
    """Returns the merged model's config."""
    load = {"dtype": torch.float32} | (load or {})
    auto = getattr(transformers, f"AutoModelFor{kind}")
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if kind == "Seq2SeqLM" else {})
    torch.manual_seed(1)
    model = auto.from_pretrained(base, **load)
    if prepare:
        prepare(model)
    with torch.no_grad():
        before = model(**inputs).logits
        model = peft.get_peft_model(model, config).eval()
        disturb((parameter for parameter in model.parameters() if parameter.requires_grad), deviation)
        expected = model(**inputs).logits
        model.save_pretrained(tmp_path / "adapter", **saving)
        lorabake.apply_lora(base, tmp_path / "adapter", tmp_path / "merged")
        merged, loading = auto.from_pretrained(tmp_path / "merged", output_loading_info=True, **load)
        assert not loading["missing_keys"]
        assert (merged(**inputs).logits - expected).norm() < 2e-4 * (expected - before).norm()
    return merged.config


@pytest.mark.parametrize("case", CASES)
def test_tiny_models(base_folder, tmp_path, case):
    name, config = CASES[case]
    merged = check_logits(base_folder(name), config, tmp_path)
    if name == "tied":
        stays_tied = case in ("tokens alone", "tied, tokens", "tied, one delta", "tied, saved as one")
        assert merged.tie_word_embeddings == stays_tied


@pytest.mark.parametrize("name", ["llama", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [50]},
    ],
    ids=str,
)
def test_a_grown_vocabulary(base_folder, tmp_path, name, options):
    def grow(model):
        model.resize_token_embeddings(52, mean_resizing=False)

    config = lora(**options)
    if "target_modules" in options and name == "llama":
        config.target_modules.add("lm_head")  # or else PEFT does not save the grown head
    assert check_logits(base_folder(name), config, tmp_path, prepare=grow).vocab_size == 52


def test_a_new_head(base_folder, tmp_path):
    check_logits(
        base_folder("tied"), lora(task_type="SEQ_CLS"), tmp_path, "SequenceClassification", load={"num_labels": 3}
    )


def test_adapter_model_bin(base_folder, tmp_path):
    config = lora(["embed_tokens", "v_proj"], ensure_weight_tying=True)
    check_logits(base_folder("tied"), config, tmp_path, safe_serialization=False)
    assert (tmp_path / "adapter" / "adapter_model.bin").exists()


def hub_folder(name):
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))


def test_real_gpt2(tmp_path):
    check_logits(hub_folder("openai-community/gpt2"), lora("all-linear", use_rslora=True), tmp_path, deviation=0.01)


def test_real_t5(tmp_path):
    config = lora("all-linear", use_dora=True, modules_to_save=["final_layer_norm"])
    check_logits(hub_folder("google-t5/t5-small"), config, tmp_path, "Seq2SeqLM", deviation=0.02)


class Network(torch.nn.Module):
    """A model of no family."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(8, 8, 3, padding=1)
        self.second_conv = torch.nn.Conv2d(8, 8, (3, 2))
        self.attention = torch.nn.MultiheadAttention(8, 2)
        self.wide = transformers.Conv1D(12, 8)
        self.square = transformers.Conv1D(12, 12)

    def forward(self, image):
        tokens = self.second_conv(self.conv(image).tanh()).flatten(2).transpose(1, 2)[0]
        return self.square(self.wide(self.attention(tokens, tokens, tokens)[0]).tanh())


CONVOLUTIONS = ["conv", "second_conv"]
NETWORK_CASES = {
    "attention": lora(["attention"], alpha_pattern={"attention": 3}, bias="all"),
    "attention before 0.22": lora(["attention"], peft_version="0.20.0"),
    "in-out": lora(["wide", "square"], lora_bias=True),
    "in-out DoRA": lora(["wide", "square"], use_dora=True),
    "convolution DoRA": lora(CONVOLUTIONS, use_dora=True),
    "convolution LoHa": LoHaConfig(r=2, alpha=6, target_modules=CONVOLUTIONS, use_effective_conv2d=True),
    "convolution LoKr": LoKrConfig(r=1, alpha=3, target_modules=CONVOLUTIONS, use_effective_conv2d=True),
    "convolution IA3": IA3Config(target_modules=CONVOLUTIONS, feedforward_modules=["second_conv"]),
    "convolution IA3, by expression": IA3Config(target_modules=".*conv", feedforward_modules="c.*"),
    "convolution OFT": OFTConfig(oft_block_size=4, target_modules=CONVOLUTIONS),
}


@pytest.mark.parametrize("case", NETWORK_CASES)
def test_a_model_of_no_family(tmp_path, case):
    torch.manual_seed(0)
    network, image = Network(), torch.randn(1, 8, 4, 4)
    disturb(network.parameters(), 0.1)
    save_file(network.state_dict(), tmp_path / "base.safetensors")
    trained = peft.get_peft_model(network, NETWORK_CASES[case])
    disturb((parameter for parameter in trained.parameters() if parameter.requires_grad), 0.3)
    trained.save_pretrained(tmp_path / "adapter")
    lorabake.apply_lora(tmp_path / "base.safetensors", tmp_path / "adapter", tmp_path / "merged.safetensors")

    base, merged = Network(), Network()
    base.load_state_dict(load_file(tmp_path / "base.safetensors"))
    merged.load_state_dict(load_file(tmp_path / "merged.safetensors"))
    with torch.no_grad():
        before = base(image)
        expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(image)
        assert (merged(image) - expected).norm() < 2e-4 * (expected - before).norm()
