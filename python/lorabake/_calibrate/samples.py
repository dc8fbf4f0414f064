"""From a corpus to sequences of tokens, with dialogues in the model's chat template. Runs in the child process."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from lorabake._base.chat_template import compile_template
from lorabake._base.errors import LorabakeError
from lorabake._base.remedies import Remedy, advise
from lorabake._base.text import counted, shortened
from lorabake._calibrate.llama import Model, ModelFile
from lorabake._calibrate.texts import Corpus, Dialogue, Turn

WINDOW = 256  # tokens of plain text in one sequence
LONGEST_DIALOGUE = 2048  # tokens; the rest is cut off
FEWEST_TOKENS = 16

_MARK = "\ue000"  # a character for private use, which stands in for a turn's content
_MOST_CHARACTERS_PER_TOKEN = 16
_PROMPT_WEIGHT = 0.25  # prompts repeat, and it is the answers that were taught


class Sample(NamedTuple):
    tokens: list[int]
    answers: list[range] | None = None  # the positions of each answer's tokens; None for plain text

    @property
    def scored(self) -> list[int]:
        """The positions whose prediction of the next token counts."""
        if self.answers is None:
            return list(range(len(self.tokens)))
        return [position - 1 for answer in self.answers for position in answer]

    @property
    def weights(self) -> list[float]:
        """What the token at each position counts in a calibration."""
        scored = set(self.scored)
        return [1 if position in scored else _PROMPT_WEIGHT for position in range(len(self.tokens))]


class TextFormat(NamedTuple):
    """What the output's metadata says, which may differ from that of the file whose vocabulary is loaded."""

    template: str | None
    last_token: int | None
    context_length: int


class ChatFrame(NamedTuple):
    """The tokens that the template puts before a user's question, and between it and the answer."""

    before: list[int]
    between: list[int]


class Tokenizer:
    def __init__(self, file: ModelFile, text_format: TextFormat) -> None:
        self._model, self._format = Model(file, vocabulary_only=True), text_format
        self._template: Any = None

    def samples(self, corpus: Corpus) -> Iterator[Sample]:
        """In the corpus's order, each made only when it is asked for."""
        size = min(WINDOW, self._format.context_length) - len(self._model.started([]))
        for passage in corpus.passages:
            if isinstance(passage, Dialogue):
                yield self._dialogue(passage, corpus)
                continue
            for piece in pieces_of(passage, 2**16):
                tokens = self._model.tokenize(piece, is_start=False)
                for start in range(0, len(tokens), size):
                    yield Sample(self._model.started(tokens[start : start + size]))

    def chat_frame(self) -> ChatFrame | None:
        """None without a template that works."""
        try:
            text = self._render([{"role": "user", "content": _MARK}], None, add_generation_prompt=True)
        except Exception:  # a template is a stranger's program
            return None
        before, mark, between = text.partition(_MARK)
        frame = ChatFrame(self._model.tokenize(before), self._model.tokenize(between, is_start=False))
        return frame if mark and frame.before and frame.between else None

    def _dialogue(self, dialogue: Dialogue, corpus: Corpus) -> Sample:
        label = self._model.file.label
        if not self._format.template:
            problem = f"{corpus.path} holds dialogues, and {label} has no chat template to put them in"
            other = 'give each as it was trained on, in a "text" field'
            raise LorabakeError("unsupported", advise(problem, Remedy("tokenizer_from", "FOLDER"), other))

        def render(turns: Sequence[Turn]) -> str:
            try:
                return self._render(turns, dialogue.tools, add_generation_prompt=False)
            except Exception as error:
                problem = f"the chat template of {label} fails on this dialogue: {shortened(str(error), 300)}"
                raise LorabakeError("invalid_file", f"{corpus.path}, line {dialogue.line:,}: {problem}.") from None

        turns, limit = dialogue.turns, min(LONGEST_DIALOGUE, self._format.context_length)
        text, most_characters = render(turns), limit * _MOST_CHARACTERS_PER_TOKEN
        tokens = self._model.tokenize(text[:most_characters])[:limit]
        answers = []
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                # The answer lies where the text differs from one with another answer.
                other = render([*turns[:index], turn | {"content": _MARK}, *turns[index + 1 :]])
                ends = _shared(text, other), len(text) - _shared(text[::-1], other[::-1])
                first, last = (_shared(tokens, self._model.tokenize(text[: min(end, most_characters)])) for end in ends)
                if first >= len(tokens):
                    break
                last += last < len(tokens) and self._model.ends_turn(tokens[last])
                answers.append(range(max(first, 1), last))
        return Sample(tokens, [answer for answer in answers if answer])

    def _render(self, turns: Sequence[Turn], tools: list[Any] | None, add_generation_prompt: bool) -> str:
        model, last = self._model, self._format.last_token
        self._template = self._template or compile_template(self._format.template or "")
        text: str = self._template.render(
            messages=turns,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            bos_token=model.spelling(model.first_token),
            eos_token=model.spelling(model.last_token if last is None else last),
        )
        return text


def pieces_of(text: str, size: int) -> Iterator[str]:
    """Pieces of at most `size` characters, which end with a line where one ends in their second half."""
    start = 0
    while start < len(text):
        end = start + size
        if end < len(text):
            end = text.rfind("\n", start + size // 2, end) + 1 or end
        yield text[start:end]
        start = end


def take(samples: Iterable[Sample], tokens: int, *, scored_only: bool = False) -> list[Sample]:
    """The first samples, until they have so many tokens. With `scored_only`, other tokens count for a quarter."""
    taken, count = [], 0
    for sample in samples:
        if scored_only and not sample.scored:
            continue
        taken.append(sample)
        count += max(len(sample.scored), len(sample.tokens) // 4) if scored_only else len(sample.tokens)
        if count >= tokens:
            break
    return taken


def check_enough(samples: Sequence[Sample], corpus: Corpus, *remedies: Remedy) -> None:
    if (count := count_tokens(samples)) < FEWEST_TOKENS:
        problem = f"{corpus.path} has only {counted(count, 'token')} of text or of answered dialogues"
        raise LorabakeError("invalid_file", advise(problem, "give a file with some hundreds at least", *remedies))


def count_tokens(samples: Iterable[Sample]) -> int:
    return sum(len(sample.tokens) for sample in samples)


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common start."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
