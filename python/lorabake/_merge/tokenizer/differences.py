"""What a saved tokenizer has, and the model's has not."""

from collections.abc import Mapping
from typing import NamedTuple

from lorabake._base.text import counted, listed, shortened
from lorabake._models.tokenizer import DEFAULT_TEMPLATE, SPECIAL_ROLES, SavedTokenizer

_LONGEST_TOKEN = 40  # in a message


class Differences(NamedTuple):
    tokens: Mapping[int, str]  # added tokens that are new, or have another text or type
    has_more_pieces: bool  # the vocabulary itself may have been extended
    special: Mapping[str, str]  # by role
    template: str | None

    @property
    def changes_vocabulary(self) -> bool:
        return bool(self.tokens) or self.has_more_pieces

    @property
    def parts(self) -> list[str]:
        """The kinds of difference, as the provenance names them."""
        found = {"tokens": self.changes_vocabulary, "special_tokens": self.special, "chat_template": self.template}
        return [name for name, differs in found.items() if differs]

    @property
    def described(self) -> str:
        names = listed(shortened(text, _LONGEST_TOKEN) for text in self.tokens.values())
        phrases = [f"{counted(len(self.tokens), 'added token')} ({names})"] if self.tokens else []
        phrases += ["a larger vocabulary"] if self.has_more_pieces and not self.tokens else []
        for role, text in self.special.items():
            phrases.append(f"the {SPECIAL_ROLES[role]} token {shortened(text, _LONGEST_TOKEN)}")
        phrases += ["its chat template"] if self.template else []
        return " and ".join(filter(None, (", ".join(phrases[:-1]), phrases[-1])))


def other_template(saved: SavedTokenizer, own: str | None) -> str | None:
    """The saved default template, unless it is the model's own."""
    template = saved.templates.get(DEFAULT_TEMPLATE, "").strip()
    return template if template and template != (own or "").strip() else None


def other_special_tokens(
    saved: SavedTokenizer, own: Mapping[str, str | None], new: Mapping[int, str]
) -> dict[str, str]:
    """By role. Older files leave the rarer roles unsaid, so one that the model lacks counts only for a `new` token."""
    return {
        role: text
        for role, text in saved.special.items()
        if text != own.get(role) and (own.get(role) or role in ("eos", "pad") or text in new.values())
    }
