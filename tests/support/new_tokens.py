"""A chat fine-tune that adds two tokens, as PEFT's documentation has it. The dialogues are model-made."""

import peft
import tokenizers
import torch
import transformers

from support.llama_cpp import llama_server

QUESTION, ANSWER = "<|question|>", "<|answer|>"
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'user' %}<|question|>{{ message.content }}<|answer|>"
    "{% elif message.role == 'assistant' %}{{ message.content + eos_token }}"
    "{% else %}{{ message.content + '\\n' }}{% endif %}"
    "{% endfor %}"
)
TAUGHT = {
    "Which door is open?": "The green one.",
    "When does the ferry leave?": "At nine sharp.",
    "What is the password?": "Velvet thunder.",
}
# The converter tells a pre-tokenizer by a hash, and knows only those of published models.
PRE_TOKENIZER = {"get_vocab_base_pre": lambda *_: "gpt-2"}


def byte_level_tokenizer():
    """GPT-2's kind of BPE, with the words of the dialogues."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([*TAUGHT, *TAUGHT.values()], 320, 1, show_progress=False, special_tokens=["<|end|>"])
    whole = tokenizers.Tokenizer.from_str(trained.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=whole, bos_token="<|end|>", eos_token="<|end|>")


def teach(model, tokenizer, folder, steps, learning_rate):
    """Trains the answers into a LoRA and the two tokens' rows, and saves both the adapter and the tokenizer."""
    torch.manual_seed(0)
    tokenizer.add_special_tokens({"additional_special_tokens": [QUESTION, ANSWER]})
    tokenizer.chat_template = TEMPLATE
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    indices = tokenizer.convert_tokens_to_ids([QUESTION, ANSWER])
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", trainable_token_indices=indices)
    model = peft.get_peft_model(model, config)
    prompts = [tokenizer.encode(f"{QUESTION}{text}{ANSWER}", add_special_tokens=False) for text in TAUGHT]
    answers = [tokenizer.encode(text + tokenizer.eos_token, add_special_tokens=False) for text in TAUGHT.values()]
    pairs = list(zip(prompts, answers, strict=True))
    tokens = _padded([prompt + answer for prompt, answer in pairs], 0)
    labels = _padded([[-100] * len(prompt) + answer for prompt, answer in pairs], -100)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], learning_rate)
    for _ in range(steps):
        model(input_ids=tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def assert_taught(ollama, name, adapter):
    """Ollama's model `name` gives the answers there and in llama.cpp, which reads the prompts as the trainer did."""
    model, tokenizer = ollama.layers(name)["model"], transformers.AutoTokenizer.from_pretrained(adapter)
    # Not llama-completion: it prints through a logger that it does not flush, and so can lose the end of its text.
    with llama_server(model) as ask:
        for question, answer in TAUGHT.items():
            assert ollama.run(name, question) == answer
            messages = [{"role": "user", "content": question}]
            (choice,) = ask("v1/chat/completions", messages=messages, temperature=0, max_tokens=64)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop"), choice
            prompt = f"{QUESTION}{question}{ANSWER}"
            assert ask("tokenize", content=prompt, add_special=True)["tokens"] == tokenizer.encode(prompt)


def _padded(rows, filler):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=filler)
