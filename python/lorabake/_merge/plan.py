"""`Plan`: the shape, type and source of every tensor of a result, for files and for arrays alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from lorabake import _core
from lorabake._base.remedies import Message
from lorabake._merge import imatrix, scales, tensor_types
from lorabake._merge.bind import Bound
from lorabake._merge.denoiser_files import make_loadable
from lorabake._merge.options import Options
from lorabake._merge.tensors import ModelPlan, PlannedTensor, list_tensors
from lorabake._merge.tokenizer import plan_tokenizer
from lorabake._models.view import TensorKey


class Measured(NamedTuple):
    """What the core measured in a run."""

    tensors: Mapping[TensorKey, _core.TensorResult]
    total: _core.RunResult
    warnings: Sequence[Message]  # that those figures call for


class Plan:
    """Making one raises every refusal that can be foreseen. It reads its inputs, and changes nothing outside itself.

    Args:
        models: One for each model, saying only what form its result takes. The steps below fill them in.
    """

    def __init__(
        self, models: Sequence[ModelPlan], bound: Bound, options: Options, matrix: _core.ImportanceMatrix | None
    ) -> None:
        self.models, self.bound, self.options = models, bound, options
        self.backend = _core.choose_backend(options.backend.lower())
        self._scaled: list[scales.ScaledWeight] = []
        for model in models:
            tensor_types.check_format(model, options.types, has_denoiser=bound.layout.has_denoiser)
        for model in models:
            list_tensors(model, bound)
            known = scales.Scales(model.view)
            drops_scales = scales.set_companions_aside(model, known, options.types)
            scales.plan_layers(model, known, options.types, drops_scales)
            tensor_types.choose_types(
                model, options.types, has_imatrix=matrix is not None, is_calibrated=options.calibrate is not None
            )
            make_loadable(model, bound)
            self._scaled += scales.attach_scales(model, known, options.types, drops_scales)
        models[0].warnings += tensor_types.idle_rule_warnings(models, options.types)
        imatrix.attach_importance(models, matrix)
        bound.core.check_coarse_types(
            self._tasks(), options.rounding, options.thread_count, options.progress_of("checking")
        )
        for model in models:
            imatrix.require_importance(model)
            tensor_types.record_types(model, options.types)
        plan_tokenizer(models[0], bound, options.tokenizer_from, options.keep_tokenizer)

    @property
    def warnings(self) -> list[Message]:
        return [*self.bound.warnings, *(warning for model in self.models for warning in model.warnings)]

    def tensors(self) -> Iterator[PlannedTensor]:
        return (tensor for model in self.models for tensor in model.tensors.values())

    def raise_scales(self) -> list[PlannedTensor]:
        """Raises the scales that merged fp8 weights would outgrow, and returns their tensors, with their `content`.

        It must precede `run`. It computes those weights in full, so a dry run on files leaves it out.
        """
        if not (tasks := [scaled.weight.task() for scaled in self._scaled]):
            return []
        threads, progress = self.options.thread_count, self.options.progress_of("checking")
        results = self.bound.model.run(tasks, mode="peaks", threads=threads, progress=progress).tensors
        raised = (scales.raise_scale(scaled, own.peaks) for scaled, own in zip(self._scaled, results, strict=True))
        return [tensor for tensor in raised if tensor]

    def run(
        self, tasks: Mapping[TensorKey, _core.Task], progress: Callable[[str, int, int], object] | None
    ) -> Measured:
        """Merges each task's tensor into its sink. A task without one is only computed."""
        options, changes = self.options, self._changes  # while the weights are still the base
        ordered, core = list(tasks.values()), self.bound.core
        result = core.model.run(
            ordered, rounding=options.rounding, threads=options.thread_count, backend=self.backend, progress=progress
        )
        warnings = core.loss_warnings(ordered, result, options.rounding)
        if not warnings and options.calibrate is None:  # which measures the effect itself
            warnings = core.noise_warnings(ordered, result, changes)
        return Measured(dict(zip(tasks, result.tensors, strict=True)), result, [*result.warnings, *warnings])

    @cached_property
    def _changes(self) -> dict[int, float]:
        return self.bound.core.measure_changes(self._tasks(), self.options.thread_count)

    def _tasks(self) -> list[_core.Task]:
        return [tensor.task() for tensor in self.tensors() if tensor.content is None]
