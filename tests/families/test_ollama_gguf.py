"""gpt-oss's experts in Ollama's files, which its converter makes only from MXFP4. tests/oracles has the rest."""

import numpy as np
import pytest

from lorabake import apply_lora
from support.files import normal, read_tensors, write_gguf, write_peft

EXPERTS, WIDTH, INNER, RANK = 3, 16, 10, 2


@pytest.mark.parametrize("is_fused", [True, False])
def test_gate_and_up_alternate_in_a_fused_stack(tmp_path, is_fused):
    rows = {"gate_up": slice(None)} if is_fused else {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    both = normal(0, EXPERTS, 2 * INNER, WIDTH)
    tensors = {f"blk.0.ffn_{name}_exps.weight": both[:, own] for name, own in rows.items()}
    tensors["blk.0.ffn_down_exps.weight"] = normal(1, EXPERTS, WIDTH, INNER)
    down, up = normal(2, EXPERTS * RANK, WIDTH), normal(3, 2 * INNER, EXPERTS * RANK)
    factors = {f"model.layers.0.mlp.experts.lora_{side}.weight": one for side, one in (("A", down), ("B", up))}
    config = {"r": RANK, "lora_alpha": 6, "target_parameters": ["mlp.experts.gate_up_proj"], "peft_version": "0.22.0"}
    base, adapter = write_gguf(tmp_path / "base.gguf", tensors, "gptoss"), write_peft(tmp_path / "a", factors, **config)

    merged = read_tensors(apply_lora(base, adapter, tmp_path / "out.gguf").output)

    changes = [3 * up[:, e::EXPERTS].astype(float) @ down[e * RANK : (e + 1) * RANK] for e in range(EXPERTS)]
    for name, own in rows.items():
        np.testing.assert_allclose(merged[f"blk.0.ffn_{name}_exps.weight"].values, (both + changes)[:, own], atol=1e-8)
