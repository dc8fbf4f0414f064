"""Every workload: its model, its adapters and its peers."""

from dataclasses import dataclass

from . import models
from .adapters import Adapter
from .models import Model
from .peers import ExportLora, Peer, Peft, Quantize, TorchLoop

LORA = (Adapter(),)
VOCABULARY = 150_000


@dataclass(frozen=True)
class Workload:
    title: str
    model: Model
    adapters: tuple[Adapter, ...] = LORA
    peers: tuple[Peer, ...] = ()
    runs: int = 3  # of lorabake and of the copy
    becomes: Model | None = None  # the same model in the types to convert to


def catalogue(tiny: bool = False) -> dict[str, Workload]:
    """`tiny` gives sizes that only show whether everything runs."""
    layers = 1 if tiny else 16
    q4, q8, bf16 = (models.llama(mix, layers) for mix in ("Q4_K_M", "Q8_0", "BF16"))
    # Quantizing the export is the same work whatever the adapter was, so one run serves every row.
    quantize = Quantize(q4, "Q4_K_M")
    part_of_q4 = ExportLora(models.llama("Q4_K_M", 1), quantize)
    q8_layer = models.llama("Q8_0", 1)
    experts = 4 if tiny else 64
    return {
        "q4": Workload("Q4_K_M, rank 16", q4, peers=(ExportLora(q4, quantize),), runs=5),
        "bf16": Workload(
            "BF16, rank 16", bf16, peers=(ExportLora(bf16), Peft(models.llama_folder("BF16", layers))), runs=5
        ),
        "q8": Workload("Q8_0, rank 16", q8, peers=(ExportLora(q8_layer, Quantize(q8_layer, "Q8_0")),)),
        "rank64": Workload("Q4_K_M, rank 64", q4, (Adapter(rank=64),), (part_of_q4,)),
        "rank256": Workload("Q4_K_M, rank 256", q4, (Adapter(rank=256),), (part_of_q4,)),
        "four": Workload("Q4_K_M, four adapters", q4, tuple(Adapter(seed=seed) for seed in range(4)), (part_of_q4,)),
        "attention": Workload(
            "Q4_K_M, attention only", q4, (Adapter(only="self_attn"),), (ExportLora(part_of_q4.model),)
        ),
        "loha": Workload("Q4_K_M, LoHa", q4, (Adapter("LoHa", dialect="lycoris"),), (TorchLoop(16),)),
        "lokr": Workload("Q4_K_M, LoKr", q4, (Adapter("LoKr", dialect="lycoris"),), (TorchLoop(16),)),
        "dora": Workload("Q4_K_M, DoRA", q4, (Adapter("DoRA"),), (TorchLoop(16),)),
        "tokenizer": Workload(
            "Q4_K_M, 150,000 tokens", models.llama("Q4_K_M", layers, VOCABULARY), peers=(ExportLora(q4, quantize),)
        ),
        "convert": Workload("BF16 to Q4_K_M", bf16, peers=(quantize,), runs=1, becomes=q4),
        "experts": Workload(
            "Mixture of experts, Q4_K",
            models.mixture_of_experts(1 if tiny else 8, experts),
            peers=(ExportLora(models.mixture_of_experts(1, experts)),),
        ),
        "sdxl": Workload(
            "SDXL, Q8_0 and F16",
            models.sdxl(32, (0, 1, 2)) if tiny else models.sdxl(320, (0, 2, 10)),
            (Adapter(dialect="lora_unet"),),
            (TorchLoop(32),),
        ),
        "flux": Workload(
            "Flux, Q4_K, split qkv",
            models.flux(256, 1) if tiny else models.flux(3072, 8),
            (Adapter(dialect="diffusers"),),
            (TorchLoop(64),),
        ),
        "int8": Workload(
            "Qwen-Image, rotated int8",
            models.qwen_image_int8(256, 1) if tiny else models.qwen_image_int8(4096, 8),
            (Adapter(dialect="diffusers"),),
            runs=5,
        ),
        "few-layers": Workload("Q4_K_M, 8 layers", models.llama("Q4_K_M", 1 if tiny else 8), runs=5),
        "layers": Workload("Q4_K_M, 80 layers", models.llama("Q4_K_M", 2 if tiny else 80)),
        "shards": Workload("F16 folder in shards", models.llama_folder("F16", 1 if tiny else 24)),
    }
