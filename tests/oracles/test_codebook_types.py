"""The types that only ggml's searches can write, with the importance matrix that most of them need."""

import numpy as np
import pytest

from lorabake import LorabakeError, _core
from support.core import bind, tensor, values_of
from support.files import normal


@pytest.mark.parametrize("type_name", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"])
def test_nearest_is_ggmls_quantization_of_the_sum(type_name):
    stored = tensor("x.weight", normal(0, 20, 512), type_name)
    change, importance = normal(1, 20, 512, deviation=0.01), np.square(normal(2, 512, deviation=1)) + 0.1
    model, result = bind([stored], [({"x.diff": change}, 1)]), bytearray(stored.nbytes)

    model.run([_core.Task("model", "x.weight", sink=_core.Sink.memory(result), importance=importance)])

    assert result == _core.quantize(values_of(stored).astype(np.float32) + change, type_name, 512, importance)
    if _core.types()[type_name].needs_importance:
        with pytest.raises(LorabakeError, match="without an importance matrix"):
            model.run([_core.Task("model", "x.weight")])
