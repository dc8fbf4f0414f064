"""What a PEFT config says of the scale, and what it can ask for that has no right merge."""

import random
import re

import pytest

from lorabake._adapters import open_adapter
from support.adapter_cases import Base
from support.files import lora_pair, write_peft

FIRST, SECOND = "model.layers.1.mlp.up_proj", "model.layers.11.mlp.up_proj"
PAIR, PRODUCT = lora_pair(FIRST, 12, 20)
OTHER_PAIR, OTHER_PRODUCT = lora_pair(SECOND, 12, 20, rank=9, seed=1)


@pytest.fixture
def base(tmp_path):
    return Base(tmp_path, {f"{FIRST}.weight": (12, 20), f"{SECOND}.weight": (12, 20)})


@pytest.fixture
def peft(tmp_path):
    return lambda tensors=PAIR, **config: write_peft(tmp_path / "peft", tensors, **{"r": 4, "lora_alpha": 6} | config)


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({}, (6 / 4, 6 / 9)),
        ({"lora_alpha": 0.5, "r": 4.0}, (0.5 / 4, 0.5 / 9)),
        ({"peft_type": " lora", "alpha_pattern": {r"(?!.*11)model(?:\.\w+){1,9}": 2}}, (2 / 4, 6 / 9)),
        ({"lora_alpha": 0}, (0, 0)),
        ({"use_rslora": True}, (6 / 2, 6 / 3)),
        ({"alpha_pattern": {"1.mlp.up_proj": 2}}, (2 / 4, 6 / 9)),
        ({"alpha_pattern": {"up_proj": 2, FIRST: 3}}, (2 / 4, 2 / 9)),
        ({"alpha_pattern": {r"\d\d\..*": 3, "up_proj": 2}}, (2 / 4, 3 / 9)),
        ({"alpha_pattern": {"^mlp.up_proj": 1, "^model.layers.1.mlp.up_proj": 2, "proj": 3}}, (2 / 4, 6 / 9)),
    ],
)
def test_scales(base, peft, config, scales):
    adapter = peft(PAIR | OTHER_PAIR, rank_pattern={"layers.11.mlp.up_proj": 9}, **config)
    base.check(adapter, {f"{FIRST}.weight": scales[0] * PRODUCT, f"{SECOND}.weight": scales[1] * OTHER_PRODUCT})


def test_a_missing_alpha_is_pefts_default(base, tmp_path):
    base.check(write_peft(tmp_path / "peft", PAIR, r=4), {f"{FIRST}.weight": 2 * PRODUCT})
    assert base.warns("default of 8")


def first_matches(folder, patterns, paths):
    """The pattern that gives each path its alpha, or None."""
    factors, _ = lora_pair("", 2, 3, rank=1)
    tensors = {path + suffix: factor for path in paths for suffix, factor in factors.items()}
    alphas = {pattern: number for number, pattern in enumerate(patterns, 2)}
    scales = open_adapter(write_peft(folder, tensors, r=1, lora_alpha=1, alpha_pattern=alphas)).resolve().data.scales
    by_alpha = {alpha: pattern for pattern, alpha in alphas.items()}
    return [by_alpha.get(scales[f"base_model.model.{path}"]) for path in paths]


PLAIN_PIECES = ["a", "b", "ab", "_", ".", ".", r"\.", ".*", "[ab]", "(a|b)", "b{2}"]
RICH_PIECES = [
    *("a", "b", ".", r"\w", r"\W", r"\d?", r"\D+", r"\b", r"\B", "[^a]", "[_-b]*", r"[\w.]+?", ".*?", "a?", "b??"),
    *(
        "(?:a|ab|)",
        "(a|b)*",
        "(.b){1,2}",
        "_{,2}",
        "a{2,}",
        "(?=a)",
        "(?!b)",
        "(?<=a)",
        "(?<!_)",
        "(?i:A)",
        "(a*)*",
        "|b",
    ),
]


@pytest.mark.parametrize("pieces", [PLAIN_PIECES, RICH_PIECES], ids=["plain", "rich"])
def test_patterns_choose_as_python_does(tmp_path, pieces):
    choices = random.Random(0)
    hits = 0
    for number in range(150):
        patterns = [choices.choice(["", "", "^"]) + "".join(choices.choices(pieces, k=3)) for _ in range(4)]
        paths = ["".join(choices.choices("ab._", k=choices.randrange(1, 7))) for _ in range(30)]
        expected = [next((key for key in patterns if re.match(rf"(.*\.)?({key})$", path)), None) for path in paths]
        assert first_matches(tmp_path / str(number), patterns, paths) == expected, (patterns, paths)
        hits += sum(key is not None for key in expected)
    assert hits > 500


@pytest.mark.parametrize("spell", [str, "^{}".format, re.escape], ids=["plain", "pinned", "escaped"])
def test_a_pattern_for_each_of_thousands_of_modules(tmp_path, spell):
    paths = [f"model.layers.{layer}.mlp.experts.{expert}.up_proj" for layer in range(24) for expert in range(128)]
    patterns = list(map(spell, paths))
    assert first_matches(tmp_path / "peft", patterns, paths) == patterns


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(.)\1", "extensions"),
        ("((a{1000}){1000}){1000}", "repeats"),
        ("a" * 3000, "longer than"),
        ("*.up_proj", "not a valid regular expression"),
        ("(" * 30 + "a" + ")+" * 30, "repeats"),
        ("(?x:(a{ 999}){ 999})", "extensions"),
        ("(?R)", "extensions"),
    ],
    ids=lambda text: text[:20],
)
def test_a_pattern_cannot_hang_the_merge(base, peft, pattern, message):
    base.refuses(peft(alpha_pattern={pattern: 1}), "invalid_config", message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"r": 8}, "the rank 8, but its factors have rank 4"),
        ({"rank_pattern": {"up_proj": 2}}, "the rank 2, but"),
        ({"r": 0}, '"r" must be an integer above 0'),
        ({"r": "4"}, '"r" must be an integer above 0, but is "4"'),
        ({"lora_alpha": None}, "finite number"),
        ({"lora_alpha": float("nan")}, "finite number"),
        ({"lora_alpha": 10**400}, "a number is too large"),
        ({"use_rslora": "false"}, "true or false"),
        ({"alpha_pattern": ["up_proj"]}, "an object"),
        ({"alpha_pattern": {"up_proj": "2"}}, "finite number"),
        ({"peft_type": "LOKR"}, '"alpha" must be the alpha of a LOKR'),
        ({"use_dora": True}, "has no lora_magnitude_vector"),
        ({"peft_type": "LOHA", "alpha": 4}, "is for LOHA"),
    ],
)
def test_a_config_that_does_not_describe_the_weights(base, peft, config, message):
    base.refuses(peft(**config), "invalid_config", message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"alora_invocation_tokens": [0]}, "activated LoRA.*at run time"),
        ({"invocation_string": "<check>"}, "activated LoRA"),
        ({"arrow_config": {"top_k": 2}}, "for each token"),
        ({"use_qalora": True}, "QA-LoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "copied layers.*merge_and_unload"),
        ({"kasa_config": {"beta": 1}}, "SVD"),
        ({"use_bdlora": {"nblocks": 2}}, "diagonal blocks"),
        *(
            ({"init_lora_weights": init}, "rewrote the base.*path_initial_model_for_weight_conversion")
            for init in ("pissa", "pissa_niter_16", "OLoRA", "corda", "astra", "lora_ga")
        ),
        ({"init_lora_weights": "loftq"}, "rewrote the base"),
        ({"init_lora_weights": "next_year"}, "may have rewritten"),
        ({"use_next_year": True}, '"use_next_year", which lorabake does not know'),
        ({"peft_type": "PREFIX_TUNING"}, "changes no weight"),
        ({"peft_type": "XLORA"}, "for each input"),
        ({"peft_type": "ADALORA"}, "merge_and_unload"),
        ({"peft_type": "OFT", "oft_block_size": 4, "peft_version": "0.22.0", "coft": True}, "constrained OFT"),
    ],
)
def test_what_has_no_right_merge(base, peft, config, message):
    base.refuses(peft(**config), "unsupported", message)


@pytest.mark.parametrize(
    "config",
    [
        {"use_next_year": False, "next_config": None, "next_pattern": {}},
        {
            "lora_dropout": 0.1,
            "merge_weights": True,
            "notes": "second run",
            "lora_dtype": "bf16",
            "loftq_config": {"loftq_bits": 4},
        },
        *({"init_lora_weights": init} for init in (False, "gaussian", "eva", "orthogonal", "mica", "nora")),
    ],
)
def test_what_cannot_change_the_result(base, peft, config):
    base.check(peft(**config), {f"{FIRST}.weight": 1.5 * PRODUCT})
