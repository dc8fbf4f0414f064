"""Made-up inputs of a layer, and the error that they bring out."""

import numpy as np


def correlated_inputs(seed, tokens, columns):
    """Inputs with a few strong directions and uneven columns, as a model's are, and their true second moments."""
    random = np.random.default_rng(seed)
    mixing = random.normal(size=(columns, columns)) / np.arange(1, columns + 1)[:, None] ** 0.8
    mixing *= np.exp(0.5 * random.normal(size=columns))
    return (random.normal(size=(tokens, columns)) @ mixing).astype(np.float32), mixing.T @ mixing


def output_error(error, hessian):
    """tr(E·H·Eᵀ)"""
    return float(np.vdot(error @ hessian, error))
