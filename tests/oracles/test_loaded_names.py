"""An adapter in the names that transformers has in memory reaches a checkpoint in those that it has on disk.

The models are those in transformers' own table of conversions, so a newer release is checked by running this again.
"""

import re

import numpy as np
import pytest
import torch
from transformers import conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.models.auto import modeling_auto

import lorabake
from support import shrunk
from support.files import read_tensors, write_peft, write_safetensors

CONVERSIONS = conversion_mapping._build_checkpoint_conversion_mapping()
TASKS = ("MULTIMODAL_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "OBJECT_DETECTION", "MASKED_LM")
CLASSES_BY_TYPE = [
    *(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS),
    modeling_auto.MODEL_MAPPING_NAMES,
]

# Entries of the table that are no model of their own, or need timm.
PARTS = {
    *("step3p5_vision", "dots3_note_audio_encoder", "dots3_note_vision_encoder", "qwen3_omni_moe_text"),
    *("UnlimitedOcrSamVisionEncoder", "UnlimitedOcrVisionEncoder", "MaskFormerDetrDecoder", "PPChart2TableModel"),
    *("mlcd_vision", "xCLIPVisionModel", "xCLIPTextModel", "legacy", "MtpModel", "timm_wrapper"),
}
# Model types that have a config of their own, and the class of another.
BORROWED = {"exaone", "sarvam_moe", "sarvam_mla", "param2moe"}
CLASSES = {"colqwen2": "ColQwen2ForRetrieval", "jev": "JevForDecision", "tipsv2_dpt": "Tipsv2DptForDensePrediction"}

_EQUAL_HEADS = {"num_key_value_heads": 4}
_SAPIENS_HEAD = {
    **{f"{part}_out_channels": [8] * count for part, count in (("upsample", 4), ("conv", 2), ("scale_conv", 3))},
    **{f"{part}_kernel_sizes": [1] * count for part, count in (("upsample", 4), ("conv", 2), ("scale_conv", 3))},
    "scale_final_input_size": 8,
    "scale_final_hidden_sizes": [8, 8],
}
# By the start of a class's name: fields without which its default config is no model, or lacks what is renamed.
FIELDS = {
    "BeitFor": {"out_indices": [1, 2, 3, 4], "add_fpn": True},
    ("Detr", "ConditionalDetr", "DeformableDetr"): {"d_model": 128, "encoder_attention_heads": 8}
    | {"backbone_config": {"out_indices": [1, 2, 3, 4]}},
    ("Dots3NoteFor", "Dots3NoteModel"): {
        "text_config": {"per_layer_config": {}},
        "vision_config": {"per_layer_config": {}},
    },
    "Dots3NoteText": {"per_layer_config": {}},
    "Gradium": _EQUAL_HEADS,
    "Nemotron3_5Transcribe": {
        "audio_config": {"asr_config": _EQUAL_HEADS, "diarization_config": {"audio_config": _EQUAL_HEADS}},
        "word_timestamp_config": _EQUAL_HEADS,
    },
    "Mimi": {"upsample_groups": 48},
    "PI05": {"tie_word_embeddings": False},
    "DFine": {"backbone_config": {"out_indices": [2, 3, 4]}},
    "DeepseekOcr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"] * 2}},
    "Dinov2": {"use_swiglu_ffn": True},
    "Dory": {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_layers": 2},
    "Emu3": {"vocabulary_map": {}},
    "Ernie4_5_VL": {"text_config": {"head_dim": 128, "hidden_size": 512, "moe_intermediate_size": [20, 12]}},
    "InklingFor": {"vision_config": {"patch_size": 4}},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"] * 2},
    "Qwen3OmniMoeFor": {"enable_audio_output": False},
    "Qwen4Exp": shrunk.QWEN4_INDEXER,
    "Sapiens2ForPo": {"head_config": _SAPIENS_HEAD},
    "Sapiens2ForS": {"head_config": _SAPIENS_HEAD},
    ("Sapiens2ForN", "Sapiens2ForI", "Sapiens2ForPoint"): {"head_config": _SAPIENS_HEAD | {"use_pixel_shuffle": True}},
    "T5Gemma2": {"text_config": {"dropout_rate": 0.0}},
}
# By the start of a class's name: parameters that `renamings.py` cannot describe, which must stay unmatched.
LEFT = {
    "Ernie4_5_VL": r"_moe\.experts",  # one list on disk holds the experts for text and then those for images
    "Inkling2": r"(attention|message)_input\.query",  # numbered from another layer, or interleaved
    "MistralLarge4": r"rotary_emb\.alpha",  # reads as an adapter's alpha
}


def class_of(key):
    found = next((classes[key] for classes in (CLASSES, *CLASSES_BY_TYPE) if key in classes), key)
    return found if isinstance(found, str) else found[0]


def entry_for(name, table, default):
    return next((entry for start, entry in reversed(table.items()) if name.startswith(start)), default)


def ways_of_saving(model):
    """A checkpoint may or may not have the levels that loading adds or removes. Saving leaves them alone."""
    every = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    others = [one for one in every if not isinstance(one, PrefixChange)]
    # Those of a model's other parts are for loading the part alone.
    outer = [one for one in every if one in others or one.scope_prefix is None or "tower" in one.scope_prefix]
    return [None, outer] if len(outer) > len(others) else [None]


def on_disk(model, state):
    return {name: one.numpy() for name, one in revert_weight_conversion(model, state).items()}


@pytest.mark.parametrize("name", sorted({class_of(key) for key in CONVERSIONS.keys() - PARTS - BORROWED} | BORROWED))
def test_every_parameter_in_memory_is_found_on_disk(name, tmp_path):
    fields = {"model_type": name} if name in BORROWED else entry_for(name, FIELDS, {})
    model = shrunk.build(class_of(name), **fields)
    tied = model.all_tied_weights_keys
    state = {key: one for key, one in model.state_dict().items() if one.is_floating_point() and key not in tied}
    trained = {key: torch.randn_like(one) for key, one in state.items() if key not in tied.values() and one.numel()}
    saved = sorted({key.rpartition(".")[0] or key for key in trained})
    adapter = write_peft(
        tmp_path / "adapter", {key: one.numpy() for key, one in trained.items()}, modules_to_save=saved
    )
    left = {key for key in trained if re.search(entry_for(name, LEFT, "^$"), key)}
    base = tmp_path / "base"
    base.mkdir()
    model.config.to_json_file(base / "config.json")

    for conversions in ways_of_saving(model):
        model._weight_conversions = conversions
        write_safetensors(base / "model.safetensors", on_disk(model, state))

        report = lorabake.apply_lora(base, adapter, tmp_path / "ours", skip_unmatched=True, overwrite=True)

        unmatched = {one.key.removeprefix("base_model.model.") for one in report.unmatched}
        assert unmatched == left, sorted({re.sub(r"\d+", "#", key) for key in unmatched ^ left})
        ours = read_tensors(tmp_path / "ours" / "model.safetensors")
        expected = on_disk(model, state | {key: one for key, one in trained.items() if key not in left})
        assert ours.keys() == expected.keys()
        wrong = [key for key in ours if not np.allclose(ours[key].values, expected[key], rtol=0, atol=1e-6)]
        assert not wrong, wrong
