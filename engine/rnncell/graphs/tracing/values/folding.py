"""The builder's element-wise functions, on values that are known while tracing."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_NOT_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "multiply_add": lambda a, b, c: a * b + c,
}


def in_numpy(function: str) -> Callable[..., Any]:
    return _NOT_IN_NUMPY.get(function) or getattr(np, function)
