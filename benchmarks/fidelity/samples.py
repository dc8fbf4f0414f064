"""Token sequences to train or score on, with the positions that count."""

from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .dialogues import Dialogue


@dataclass(frozen=True)
class Samples:
    """Both tensors are [sequence, position]. `scored` marks the positions whose prediction counts."""

    tokens: torch.Tensor
    scored: torch.Tensor

    @property
    def next_tokens(self) -> torch.Tensor:
        """What follows each scored position."""
        return self.tokens.roll(-1, 1)[self.scored]

    def hidden_states(self, network: PreTrainedModel) -> torch.Tensor:
        """The output layer's input at each scored position."""
        return network.base_model(self.tokens, use_cache=False).last_hidden_state[self.scored]

    def word_for_word(self, predictions: torch.Tensor) -> list[bool]:
        """For each sequence, whether greedy decoding would write all its scored tokens."""
        right = predictions.argmax(-1) == self.next_tokens
        return [bool(part.all()) for part in right.split(self.scored.sum(1).tolist())]


def windows(tokenizer: PreTrainedTokenizerBase, text: str, count: int, length: int) -> Samples:
    """Evenly spaced over the text."""
    tokens = torch.tensor(tokenizer(text).input_ids)
    starts = torch.linspace(0, len(tokens) - length, count).long()
    chosen = torch.stack([tokens[start : start + length] for start in starts])
    return Samples(chosen, torch.ones_like(chosen, dtype=torch.bool))


def answers(tokenizer: PreTrainedTokenizerBase, dialogues: list[Dialogue]) -> Samples:
    """Scores the last turn of each dialogue, with the token that ends it."""
    sequences, marks = [], []
    for *prompt, answer in dialogues:
        opening = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        tokens = torch.tensor(tokenizer(opening + answer["content"] + tokenizer.eos_token).input_ids)
        following = torch.arange(len(tokens)) + 1
        sequences.append(tokens)
        marks.append((following >= len(tokenizer(opening).input_ids)) & (following < len(tokens)))
    return Samples(pad_sequence(sequences, batch_first=True), pad_sequence(marks, batch_first=True))
