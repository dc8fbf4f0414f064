"""Carries a saved tokenizer into a model's folder."""

from collections.abc import Mapping

from lorabake._base.errors import LorabakeError
from lorabake._base.remedies import Remedy, advise
from lorabake._merge.tensors import ModelPlan
from lorabake._merge.tokenizer.differences import Differences, other_special_tokens, other_template
from lorabake._models.tokenizer import (
    CONFIG_FILE,
    DEFAULT_TEMPLATE,
    NAMED_TEMPLATES,
    SETTINGS_FILES,
    SPECIAL_TOKENS_FILE,
    TEMPLATE_FILE,
    VOCABULARY_FILES,
    SavedTokenizer,
)

_FILES = (*VOCABULARY_FILES, *SETTINGS_FILES)


class FolderResult:
    """Edits the plan of a folder whose own tokenizer is `own`."""

    def __init__(self, plan: ModelPlan, own: SavedTokenizer) -> None:
        self._plan, self._own = plan, own

    def compare(self, saved: SavedTokenizer, has_new_rows: bool) -> Differences:
        """Raises if `saved` does not fit the model. `has_new_rows`: the tables grow for its adapter."""
        own, tokens = self._own, {}
        if saved.added and (has_new_rows or own.has_any(_FILES)):
            known = {index: token.text for index, token in own.added.items()}
            tokens = {index: token.text for index, token in saved.added.items() if known.get(index) != token.text}
        if tokens and not (self._has_row(max(tokens)) and (has_new_rows or own.added.keys() <= saved.added.keys())):
            problem = f"{saved.folder} has added tokens that the model has no place for"
            raise LorabakeError("unsupported", advise(problem, "check that this is the model it was trained on"))
        special = other_special_tokens(saved, own.special, tokens) if saved.special else {}
        template = other_template(saved, own.templates.get(DEFAULT_TEMPLATE)) if saved.templates else None
        differences = Differences(tokens, has_new_rows and saved.has_any(VOCABULARY_FILES), special, template)
        if differences.changes_vocabulary:
            saved.check_document()
        return differences

    def take(self, saved: SavedTokenizer, differences: Differences | None) -> None:
        """Takes what differs, or all. The model's own files stay where its vocabulary does."""
        own = self._own
        if differences is None or differences.changes_vocabulary or not own.has_any(_FILES):
            self._copy_files(saved)
            self.set_templates(saved.templates or own.templates)
        else:
            self._set_special_tokens(differences.special)
            if differences.template:
                self.set_templates(saved.templates)
        if end := (differences or saved).special.get("eos"):
            ids = {token.text: index for each in (own, saved) for index, token in each.added.items()}
            if end in ids:
                self._stop_at(ids[end])

    def keep(self, is_asked: bool) -> None:
        if self._plan.is_grown and not is_asked:
            problem = "The vocabulary has grown, so the output needs the new tokenizer"
            self._plan.warnings.append(advise(problem, Remedy("tokenizer_from", "FOLDER")))

    def set_templates(self, templates: Mapping[str, str]) -> None:
        files = self._plan.side_files
        earlier = [name for name in files if name.startswith(f"{NAMED_TEMPLATES}/")]
        files |= dict.fromkeys([*earlier, *(f"{NAMED_TEMPLATES}/{p.name}" for p in self._own.named_template_files())])
        for name, text in templates.items():
            file = TEMPLATE_FILE if name == DEFAULT_TEMPLATE else f"{NAMED_TEMPLATES}/{name}.jinja"
            files[file] = text.encode(errors="replace")
        if DEFAULT_TEMPLATE in templates and self._own.has_any(["chat_template.json"]):
            files["chat_template.json"] = {"chat_template": templates[DEFAULT_TEMPLATE]}

    def _copy_files(self, saved: SavedTokenizer) -> None:
        """A tokenizer's files belong together: none of the old one may stay beside a whole new one."""
        saved.check_document()
        for name in _FILES:
            if saved.has_any([name]):
                self._plan.side_files[name] = (saved.folder / name).read_bytes()
            elif saved.has_any(VOCABULARY_FILES):
                self._plan.side_files[name] = None
        if not self._has_row(last := max(saved.text_tokens, default=0)):
            self._plan.warnings.append(f"{saved.folder} has tokens up to {last:,}, and the model has fewer rows.")

    def _set_special_tokens(self, special: Mapping[str, str]) -> None:
        fields = {f"{role}_token": text for role, text in special.items()}
        for name in (CONFIG_FILE, SPECIAL_TOKENS_FILE) if fields else ():
            if name == CONFIG_FILE or self._own.has_any([name]):
                self._own.check_files()
                self._plan.side_files[name] = self._own.settings(name) | fields

    def _has_row(self, index: int) -> bool:
        size = next((part["vocab_size"] for part in self._plan.config_sections() if "vocab_size" in part), None)
        return not isinstance(size, int) or index < size

    def _stop_at(self, token: int) -> None:
        """Makes `generate` stop at the token. It reads the generation config, or else the config; not the tokenizer."""
        generation = self._own.settings("generation_config.json")
        settings = generation or self._plan.config
        known = settings.get("eos_token_id")
        ends = known if isinstance(known, list) else [] if known is None else [known]
        if token not in ends:
            settings["eos_token_id"] = [token, *ends] if generation and ends else token
            if generation:
                self._plan.side_files["generation_config.json"] = generation
