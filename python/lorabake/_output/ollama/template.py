"""From a Jinja chat template to one of Ollama's, which are Go's.

The template is not translated. It is run on dialogues of marks, which shows the text that it puts around each turn.
"""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from lorabake._base.chat_template import compile_template
from lorabake._models.tokenizer import MAX_TEMPLATE_BYTES

MAX_SECONDS = 30
MAX_MEMORY = 2**30

_MARK = re.compile("\ue000.")  # a character for private use, and a digit
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ROLES = ("system", "user", "assistant", "user", "assistant", "user")
_TURNS = [{"role": role, "content": f"\ue000{index}"} for index, role in enumerate(_ROLES)]
# One, two and three questions: without a system prompt, then with one.
_DIALOGUES = [_TURNS[first:end] for first in (1, 0) for end in (2, 4, 6)]


class Frame(NamedTuple):
    """The text around the turns of a dialogue."""

    start: str  # before the first question, if there is no system prompt
    before_answer: str
    after_answer: str  # up to the next question
    end: str  # after the last question
    around_system: tuple[str, str] | None = None  # in place of `start`; None if the template has no such place

    @property
    def tags(self) -> set[str]:
        """What looks like special tokens in it."""
        return set(_TAG.findall(" ".join(self[:4])))

    @property
    def stop(self) -> list[str]:
        """What shows that an answer is over."""
        line = self.after_answer.strip().partition("\n")[0]
        return [tag[0] if (tag := _TAG.match(line)) else line] if line else []

    def go_template(self) -> str:
        before, after = map(_literal, self.around_system or (self.start, "\n\n"))
        start, before_answer, after_answer, end = map(_literal, self[:4])
        lines = (
            "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + start + "{{ end }}",
            "{{- $answered := false }}",
            "{{- range .Messages }}",
            '{{- if eq .Role "user" }}{{ if $answered }}'
            + after_answer
            + "{{ end }}{{ .Content }}{{ $answered = false }}",
            '{{- else if eq .Role "assistant" }}' + before_answer + "{{ .Content }}{{ $answered = true }}",
            "{{- end }}",
            "{{- end }}",
            "{{- if not $answered }}" + end + "{{ end }}",
        )
        return "\n".join(lines)

    def render(self, turns: Sequence[dict[str, str]]) -> str:
        """As Ollama does with `go_template`, for turns that alternate."""
        texts = [turn["content"] for turn in turns]
        start = texts.pop(0).join(self.around_system) if self.around_system else self.start
        joints = (self.after_answer if index % 2 else self.before_answer for index in range(len(texts) - 1))
        return start + "".join(text + joint for text, joint in zip(texts, [*joints, self.end], strict=True))


def find_frame(template: str, first_token: str, last_token: str, adds_first_token: bool) -> Frame | None:
    """None unless the template puts the same text around every turn. `adds_first_token`: the tokenizer does that."""
    texts = _rendered(template, first_token, last_token)
    if adds_first_token:
        texts = [text.removeprefix(first_token) for text in texts]
    plain, with_system = _MARK.split(texts[1]), _MARK.split(texts[4])
    if len(plain) != 4:
        return None
    frame = Frame(plain[0], plain[1], plain[2], plain[3])
    if list(map(frame.render, _DIALOGUES[:3])) != texts[:3]:
        return None
    whole = frame._replace(around_system=(with_system[0], with_system[1])) if len(with_system) == 5 else None
    return whole if whole and list(map(whole.render, _DIALOGUES[3:])) == texts[3:] else frame


def _literal(text: str) -> str:
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""  # JSON's escapes are Go's too


def _rendered(template: str, first_token: str, last_token: str) -> list[str]:
    """Each dialogue's text, which is empty where the template fails. A stranger's program runs in a child process."""
    command, job = [sys.executable, "-c", _START, *sys.path], json.dumps([template, first_token, last_token])
    try:
        child = subprocess.run(command, input=job.encode(), capture_output=True, timeout=MAX_SECONDS, check=True)
        texts: list[str] = json.loads(child.stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        return [""] * len(_DIALOGUES)
    return texts


def serve() -> None:
    """The child's side."""
    if sys.platform == "linux":
        import resource

        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    source, first, last = json.load(sys.stdin)
    template, texts = compile_template(source), [""] * len(_DIALOGUES)
    for index, turns in enumerate(_DIALOGUES):
        with suppress(Exception):
            text = template.render(messages=turns, add_generation_prompt=True, bos_token=first, eos_token=last)
            texts[index] = text if len(text.encode()) <= MAX_TEMPLATE_BYTES else ""
    json.dump(texts, sys.stdout)
