"""A caller's mappings of name to array, as the models that binding and planning know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._models.arrays import Array, describe
from lorabake._models.files import OpenedModel
from lorabake._models.protection import WriteCheck, write_check
from lorabake._models.view import MAIN_ROLE, ROLES, ModelView, TensorKey

# From name to array; or from role to such a mapping.
Weights: TypeAlias = Mapping[str, Any]

_NOT_A_TENSOR = "_extra_state"  # PyTorch lets a module put any object into its state under this name


class Overlaps:
    """Which arrays share memory."""

    def __init__(self, arrays: Mapping[TensorKey, Array]) -> None:
        self._arrays = arrays
        self._overlapping: dict[TensorKey, list[TensorKey]] = {}
        reaching: list[TensorKey] = []
        for key in sorted((key for key in arrays if arrays[key].size), key=lambda key: arrays[key].address):
            start = arrays[key].address
            reaching = [other for other in reaching if arrays[other].address + arrays[other].size > start]
            for other in reaching:
                self._overlapping.setdefault(key, []).append(other)
                self._overlapping.setdefault(other, []).append(key)
            reaching.append(key)

    def of(self, key: TensorKey) -> Sequence[TensorKey]:
        """The other arrays that share a byte with this one."""
        return self._overlapping.get(key, ())

    def aliases(self, key: TensorKey) -> list[TensorKey]:
        """All the names of one array, this one first."""
        return [key, *(other for other in self.of(key) if self.is_alias(key, other))]

    def is_alias(self, key: TensorKey, other: TensorKey) -> bool:
        first, second = self._arrays[key], self._arrays[other]
        return first.is_same(second) and first.problem == second.problem


@dataclass
class Resident:
    """The models of one call or one handle."""

    given: Mapping[str, Weights]  # by role
    arrays: dict[TensorKey, Array]
    overlaps: Overlaps
    views: list[ModelView]
    bases: dict[str, dict[str, _core.Tensor]]  # the views' tensors, by role: where merges read the base from
    scales_checked: set[TensorKey] = field(default_factory=set)  # found to have a readable scale, or to need none
    is_by_role: bool = False  # how the caller gave them
    is_copied: bool = False  # results go into new arrays, and these are only read

    @cached_property
    def size(self) -> int:
        """In bytes, counting a tensor of several names once."""
        return sum({array.address: array.size for array in self.arrays.values()}.values())

    @property
    def title(self) -> str:
        """For people: what the first model calls itself."""
        view = self.views[0]
        titles = (view.metadata.get("general.name"), view.config.get("_name_or_path"))
        return next((title for title in titles if title and isinstance(title, str)), view.label)

    @cached_property
    def _can_write(self) -> WriteCheck:
        return write_check()

    def is_read_only(self, key: TensorKey) -> bool:
        array = self.arrays[key]
        return array.is_read_only or not (array.on_device or self._can_write(array.address, array.size))

    def rebase(self, key: TensorKey, source: _core.Source, offset: int) -> None:
        """From now on, this tensor's base is read from there, under each of its names."""
        array = self.arrays[key]
        for role, name in self.overlaps.aliases(key):
            self.bases[role][name] = _core.Tensor(name, array.type, array.shape, source, offset)

    def follow_current_streams(self) -> None:
        for array in self.arrays.values():
            if array.on_device:
                array.on_device.follow_current_stream()

    def check_unmoved(self) -> None:
        for (role, name), array in self.arrays.items():
            value = self.given[role].get(name)
            if value is None or not describe(name, value).is_same(array):
                raise LorabakeError(
                    "invalid_argument",
                    f"{name} is no longer the array that it was, so a change would not reach the model. Give a dict of "
                    "the model's own arrays, and close a Switcher before the model is moved, converted or replaced.",
                )


def open_resident(
    weights: Weights, metadata: Any, config: Any, stored: Mapping[str, OpenedModel] | None = None
) -> Resident:
    """The files that the arrays were loaded from, if they are `stored`, supply the metadata and the config."""
    given = _by_role(weights)
    is_by_role = given.get(MAIN_ROLE) is not weights
    metadata_of = _per_role(metadata, "metadata", given, is_by_role)
    config_of = _per_role(config, "config", given, is_by_role)
    named = {role: _describe_all(values) for role, values in given.items()}
    arrays = {(role, name): array for role, own in named.items() for name, array in own.items()}
    resident = Resident(given, arrays, Overlaps(arrays), [], {}, is_by_role=is_by_role)
    for role, own in named.items():
        if file := (stored or {}).get(role):
            metadata_of.setdefault(role, dict(file.view.metadata))
            config_of.setdefault(role, dict(file.view.config))
        label = f"the {role} in memory"
        resident.bases[role] = {name: array.tensor(name, label) for name, array in own.items()}
        described = metadata_of.get(role, {}), config_of.get(role, {})
        resident.views.append(ModelView(role, label, "memory", resident.bases[role], *described))
    return resident


def _by_role(weights: Weights) -> dict[str, Weights]:
    if not isinstance(weights, Mapping) or not weights:
        given = "an empty one" if isinstance(weights, Mapping) else f"a {type(weights).__name__}"
        remedy = "Give a PyTorch model as model.state_dict(keep_vars=True); apply_lora takes files"
        raise LorabakeError("invalid_argument", f"The weights must be a dict of arrays, not {given}. {remedy}.")
    if not isinstance(next(iter(weights.values())), Mapping):
        return {MAIN_ROLE: weights}
    for role, values in weights.items():
        if role not in ROLES or not isinstance(values, Mapping) or not values:
            message = f"{role!r} is not a role with a dict of arrays. The roles are {', '.join(ROLES)}."
            raise LorabakeError("invalid_argument", message)
    return {role: weights[role] for role in ROLES if role in weights}


def _per_role(given: Any, what: str, models: Mapping[str, Weights], is_by_role: bool) -> dict[str, dict[str, Any]]:
    if given is None:
        return {}
    by_role = _plain(given, what) if is_by_role else {MAIN_ROLE: given}
    if not by_role.keys() <= models.keys():
        message = f"The weights are given by role, so the {what} must be too. The roles are {', '.join(models)}."
        raise LorabakeError("invalid_argument", message)
    return {role: _plain(values, what) for role, values in by_role.items()}


def _describe_all(values: Weights) -> dict[str, Array]:
    if others := [name for name in values if not isinstance(name, str)]:
        raise LorabakeError("invalid_argument", f"The names of weights must be strings, not {others[0]!r:.60}.")
    return {name: describe(name, value) for name, value in values.items() if not name.endswith(_NOT_A_TENSOR)}


def _plain(given: Any, what: str) -> dict[str, Any]:
    """A dict of Python's own values, from a mapping or from a transformers config."""
    values = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
        raise LorabakeError("invalid_argument", f"The {what} must be a dict with names as keys, not {given!r:.60}.")
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in values.items()}
