"""A peer: PEFT's load, merge and save. Its arguments are the model, the adapter and the output."""

import sys

import torch
from peft import PeftModel
from transformers import LlamaForCausalLM

if __name__ == "__main__" and len(sys.argv) > 1:
    base, adapter, output = sys.argv[1:]
    model = LlamaForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
