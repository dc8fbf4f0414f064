"""What trainers record in an adapter's metadata. It is a stranger's text, so nothing about its form is assumed."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from lorabake._base.json_files import json_or_none, object_or_empty

_TRIGGER_KEYS = (
    "modelspec.trigger_phrase",
    "trigger_words",
    "trigger_word",
    "trainedWords",
    "instance_prompt",
    "adapter.lora.prompt_prefix",
)
# Our word for each fact, and the keys that may hold it, best first.
_TRAINING_KEYS = {
    "title": ("modelspec.title", "ss_output_name", "general.name"),
    "author": ("modelspec.author", "general.author"),
    "license": ("modelspec.license", "general.license"),
    "date": ("modelspec.date",),
    "trainer": ("ss_network_module",),
    "steps": ("ss_steps", "ss_max_train_steps"),
    "epochs": ("ss_epoch", "ss_num_epochs"),
    "images": ("ss_num_train_images",),
    "resolution": ("modelspec.resolution", "ss_resolution"),
    "learning rate": ("ss_unet_lr", "ss_learning_rate"),
    "optimizer": ("ss_optimizer",),
    "task": ("task_type", "adapter.lora.task_name"),
    "PEFT version": ("peft_version",),
}
_MOST_TAGS = 8


def trigger_words(metadata: Mapping[str, Any]) -> list[str]:
    words = []
    for text in filter(None, (_text(metadata.get(key)) for key in _TRIGGER_KEYS)):
        listed = json_or_none(text)
        words += [str(word).strip() for word in (listed if isinstance(listed, list) else [text])]
    return list(dict.fromkeys(words))


def frequent_tags(metadata: Mapping[str, Any]) -> list[str]:
    """kohya and ai-toolkit count the tags of the captions, as {data set: {tag: count}}. A trigger word leads them."""
    totals: Counter[str] = Counter()
    for counts in object_or_empty(metadata.get("ss_tag_frequency")).values():
        for tag, count in object_or_empty(counts).items():
            if isinstance(count, int) and tag.strip():
                totals[tag.strip()] += count
    return [tag for tag, _ in totals.most_common(_MOST_TAGS)]


def training_record(metadata: Mapping[str, Any]) -> dict[str, str]:
    # ai-toolkit nests these two as JSON.
    software, progress = (object_or_empty(metadata.get(key)) for key in ("software", "training_info"))
    nested = {"trainer": software.get("name"), "steps": progress.get("step"), "epochs": progress.get("epoch")}
    record = {}
    for fact, keys in _TRAINING_KEYS.items():
        texts = [_text(value) for value in (nested.get(fact), *map(metadata.get, keys))]
        if any(texts):
            record[fact] = next(filter(None, texts))
    return record


def _text(value: Any) -> str:
    text = str(value).strip()
    return "" if text == "None" else text  # kohya writes the word for an unset option
