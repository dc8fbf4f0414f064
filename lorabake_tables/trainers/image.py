"""The programs that train adapters for image and video models. Where several rows fit a file, the first names it.

They all write single files. What their tensors and headers mean is in csrc/checks/.
"""

from lorabake_tables.trainers.schema import ANY, Sign, Trainer

IMAGE_TRAINERS = (
    Trainer(
        "kohya's sd-scripts",
        "48d368fa",
        "single file",
        (Sign(header={"ss_sd_scripts_commit_hash": ANY}),),
        recognised_by="`ss_sd_scripts_commit_hash` in the header",
        scale="`alpha / rank`, by the trained rank under `split_qkv`. OFT's `alpha` is a limit.",
        order="q, k, v, one after the other",
    ),
    Trainer(
        "musubi-tuner",
        "30c658c",
        "single file",
        # It writes sd-scripts' header, less the commit and what only Stable Diffusion has.
        (
            Sign(header={"ss_network_module": r"musubi_tuner\..*"}),
            Sign(header={"ss_network_module": r"networks\.lora_(wan|framepack|qwen_image|zimage|flux_2|hv_1_5)"}),
        ),
        recognised_by="`ss_network_module` in the header",
        scale="`alpha / rank`. Its converter folds that into the factors, and keeps the header.",
    ),
    Trainer(
        "ai-toolkit",
        "0.12.26",
        "single file",
        (Sign(header={"software.name": "ai-toolkit"}),),
        recognised_by="`software` in the header",
        scale="`alpha / rank`, times LoCon's `scalar`; 1 with dotted keys. Its DoRA saves no alpha.",
    ),
    Trainer(
        "OneTrainer",
        "23df3832",
        "single file",
        (Sign(header={"ot_revision": ANY}), Sign(key=r".*\.oft_R\.scaled_oft")),
        recognised_by="`ot_revision` in the header",
        scale="`alpha / rank`, folded into the factors in its diffusers format",
        order="OFT turns convolutions the other way than PEFT's",
    ),
    Trainer(
        "SimpleTuner",
        "4.8.0",
        "single file",
        (
            Sign(header={"lycoris_config": ANY}),
            Sign(header={"modelspec.implementation": "diffusers", "lora_adapter_metadata": ANY}),
        ),
        recognised_by="`lycoris_config`, or ModelSpec beside diffusers' config, in the header",
        scale="As diffusers, or as LyCORIS",
    ),
    Trainer(
        "DiffSynth-Studio",
        "fed7b18f",
        "single file",
        (),  # any state dict of a model with PEFT's layers has the same keys
        recognised_by="Not told apart: `.lora_A.default.weight`, and no header",
        scale="1, since it sets alpha to the rank",
        order="MiniMax H3's `qkv_proj` is in [its base's order](diffusion-models.md#minimax-h3), which you must name",
    ),
)
