"""MLX's adapters: `M.lora_a` and `M.lora_b`, DoRA's `M.m`, or whole parameters. `scale` is the whole factor."""

import re
from collections.abc import Sequence

from lorabake._adapters.fields import Fields
from lorabake._adapters.mlx_weights import check_not_folded, names_folded_model, restore_whole_weights
from lorabake._adapters.modules import Key, Module, scales_of, tensors_of, transposed
from lorabake._adapters.opened import OpenedAdapter, ResolvedAdapter
from lorabake._adapters.targets import ModelTargets, lies_in
from lorabake._adapters.trainers import Trainer
from lorabake._base.errors import LorabakeError
from lorabake._base.names import GGUF_EMBEDDING, GGUF_HEAD
from lorabake._core import AdapterData, Tensor
from lorabake._families.layout import Target

_DEFAULT_SCALE = 20.0
_FACTORS = ("lora_a", "lora_b")
_WRAPPED = ("linear", "embedding", "original_layer")  # where an adapted layer keeps the layer itself
_EMBEDDING = re.compile(r"embed_tokens|embed_in|\w*embeddings?|wte|wpe")


class MlxAdapter(OpenedAdapter):
    convention = "MLX"
    scale_name = "scale"

    def _parsable_tensors(self) -> Sequence[Tensor]:
        return tensors_of(self._modules(ModelTargets(None, ())))

    def _resolve(self, model: ModelTargets) -> ResolvedAdapter:
        fields = Fields(str(self.config_path), self.config)
        kind = (fields.text("fine_tune_type") or "lora").strip().lower()
        if kind not in ("lora", "dora", "full"):
            raise fields.invalid("fine_tune_type", '"lora", "dora" or "full"')
        if foreign := next((key for key in self.weights.keys if key.suffix and not key.states_scale), None):
            raise fields.disagreement(f"is MLX's, which has no tensor like {foreign.module}.{foreign.suffix}")
        modules = self._modules(model)
        is_dora = kind == "dora" or bool(fields.values.get("use_dora"))  # early releases had that switch
        check_not_folded(model, str(self.path))
        restore_whole_weights(modules, model, str(self.path))
        for module in modules:
            if down := module.get("lora_A.weight"):
                module.scale = _scale(fields, module, down.shape[-2], self.trainers)
                if module.get("lora_magnitude_vector") and not is_dora:
                    raise fields.disagreement(f"is not for DoRA, but the weights hold {module.name}.m")
                if kind == "dora" and not module.get("lora_magnitude_vector"):
                    message = f"{self.files[0]} lacks {module.name}.m, the magnitude that DoRA needs."
                    raise LorabakeError("incomplete_adapter", message)
        # MLX's tied models have no head: they apply the adapted embedding as a linear layer.
        keeps_tied = any(
            _touches(modules, tie.embedding, model) and not _touches(modules, tie.head, model)
            for tie in (model.layout.ties if model.layout else ())
        )
        is_head_left = model.has_own_gguf_head and not _touches(modules, GGUF_HEAD, model)
        warnings = []
        if is_head_left and _touches(modules, GGUF_EMBEDDING, model):
            warnings.append(
                f"{self.path}: its change goes into the embedding alone, since this GGUF has an output head of its "
                "own. If the original model has tie_word_embeddings, merge into its folder and convert the result."
            )
        data = AdapterData(self.name, tensors_of(modules), scales_of(modules), "adapter_config.json (MLX)")
        return ResolvedAdapter(data, tuple(warnings), keeps_tied)

    def why_needs_model(self, resolved: ResolvedAdapter) -> str | None:
        if names_folded_model(self.declared_base):
            return f"MLX multiplies the weights of {self.declared_base} by constants"
        # In a tied model, a change to the embedding reaches the head too.
        if table := next((t.name for t in self.tensors if "emb" in t.name or "wte" in t.name), None):
            return f"it changes {table}"
        if whole := next((t.name for t in resolved.data.tensors if Key.parse(t.name).split()[1] == "weight"), None):
            return f"it holds the whole of {whole}, which MLX keeps in another form in some models"
        return None

    def _modules(self, model: ModelTargets) -> list[Module]:
        modules: dict[str, Module] = {}
        for tensor in self.tensors:
            name, _, suffix = tensor.name.rpartition(".")
            modules.setdefault(name, Module(name)).parts[suffix] = tensor
        factor_names = next((trainer.factor_names for trainer in self.trainers if trainer.factor_names), _FACTORS)
        for module in modules.values():
            _respell(module, factor_names, model)
        for inner in modules.values():
            outer = modules.get(inner.name.rpartition(".")[0])
            if outer and outer.algorithm and inner.leaf in _WRAPPED and not inner.algorithm:
                inner.rename(outer.name)
        return list(modules.values())


def _scale(fields: Fields, module: Module, rank: int, trainers: Sequence[Trainer]) -> float:
    parameters = fields.section("lora_parameters")
    if not parameters.values:
        raise fields.invalid("lora_parameters", "an object that holds the rank and the scale that it was trained with")
    stated_rank, own_scale = parameters.count("rank", rank), None
    for trainer in (trainer for trainer in trainers if trainer.module_scales):
        ranks, scales = fields.section(trainer.module_ranks), fields.section(trainer.module_scales)
        if ranks.values or scales.values:
            stated_rank, own_scale = ranks.count(module.name), scales.number(module.name)
    if stated_rank != rank:
        raise fields.disagreement(f"gives {module.name} the rank {stated_rank}, but its factors have rank {rank}")
    if own_scale is not None:
        return own_scale
    # Releases that write `fine_tune_type` ignore an alpha; of the earlier ones, some do and some do not.
    if "fine_tune_type" not in fields.values and parameters.number("alpha", rank) != rank:
        raise LorabakeError(
            "unsupported",
            f"{parameters.label} has both scale and alpha, and does not show whether its release of MLX-LM "
            'multiplied scale by alpha / rank. If LoRALinear does so in that release, multiply "scale" by it. Then '
            'remove "alpha".',
        )
    return parameters.number("scale", _DEFAULT_SCALE)


def _respell(module: Module, factor_names: tuple[str, str], model: ModelTargets) -> None:
    """Gives a pair PEFT's names and orientation. Half a pair is left as it is, for the core to report."""
    first, second = map(module.parts.get, factor_names)
    if not (first and second and len(first.shape) == len(second.shape) >= 2):
        return
    for name in factor_names:
        del module.parts[name]
    if len(first.shape) > 2:  # experts: [E, r, in] and [E, out, r]
        down, up = first, second
    elif _is_embedding(module, (first.shape[0], second.shape[1]), model.weight(module.name)):
        down, up = second, first  # [vocabulary, r] and [r, dim]
    else:
        down, up = transposed(first), transposed(second)  # [in, r] and [r, out]
    module.put("lora_A.weight", down)
    module.put("lora_B.weight", up)
    if magnitude := module.pop("m"):
        module.put("lora_magnitude_vector", magnitude)  # one for each row, in an embedding too


def _is_embedding(module: Module, product_shape: tuple[int, int], target: Target | None) -> bool:
    is_named_so = bool(_EMBEDDING.fullmatch(module.leaf))
    if target is None or product_shape[0] == product_shape[1]:
        return is_named_so
    return is_named_so or ("emb" in module.leaf and tuple(target.shape) == product_shape)


def _touches(modules: Sequence[Module], tensor: str, model: ModelTargets) -> bool:
    return any(lies_in(model.weight(module.name), tensor) for module in modules)
