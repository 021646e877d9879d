"""Matrix products."""

import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.registry import operator
from rnncell.graphs.tracing.values.algebra import matmul, reduce
from rnncell.graphs.tracing.values.tensors import GraphTensor

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*+)(?:->({_TERM}))?")
_LONGEST_EQUATION = 200


@operator("MatMul")
def mat_mul(a: GraphTensor, b: GraphTensor) -> GraphTensor:
    if b.ndim == 1:
        return mat_mul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    return matmul(a, b)


@operator("Gemm")
def gemm(
    a: GraphTensor,
    b: GraphTensor,
    c: GraphTensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> GraphTensor:
    if (a.ndim, b.ndim) != (2, 2):
        raise NotTraceable("it is compiled only for two matrices")
    product = matmul(a.mT if transA else a, b.mT if transB else b)
    if alpha != 1:
        product = product * alpha
    if c is None or beta == 0:
        return product
    return product + (c if beta == 1 else c * beta)


class _Factor(NamedTuple):
    """An operand of Einsum, with a label for each axis."""

    tensor: GraphTensor
    labels: list[str]

    def arranged(self, labels: list[str]) -> GraphTensor:
        return self.tensor.transpose(*map(self.labels.index, labels))

    def size_of(self, label: str) -> int:
        return self.tensor.shape[self.labels.index(label)]

    def summed_but_for(self, kept: set[str]) -> _Factor:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        tensor = reduce("add", self.tensor, axes) if axes else self.tensor
        return _Factor(tensor, [label for label in self.labels if label in kept])


@operator("Einsum")
def einsum(*tensors: GraphTensor, equation: str) -> GraphTensor:
    """Contracts the operands from left to right, each pair as one product."""
    terms, output = _parse(equation, tensors)
    factors = [_diagonal(tensor, term) for tensor, term in zip(tensors, terms, strict=True)]
    result = factors[0]
    for index, factor in enumerate(factors[1:], 2):
        later = {label for each in factors[index:] for label in each.labels}
        result = _contract(result, factor, later | set(output))
    return result.summed_but_for(set(output)).arranged(output)


def _parse(equation: str, tensors: tuple[GraphTensor, ...]) -> tuple[list[list[str]], list[str]]:
    """Each operand's labels, and the result's. An ellipsis gets numbers, counted from its end."""
    text = equation.replace(" ", "")
    match = _EQUATION.fullmatch(text) if len(text) <= _LONGEST_EQUATION else None
    if not match:
        raise NotTraceable(f"the equation {equation!r:.200} is not understood")

    def labels(term: str, covered: int) -> list[str]:
        before, ellipsis, after = term.partition("...")
        numbers = range(covered, 0, -1) if ellipsis else ()
        return [*before, *map(str, numbers), *after]

    texts = match[1].split(",")
    covered = [
        tensor.ndim - len(term.replace("...", ""))
        for term, tensor in zip(texts, tensors, strict=True)
    ]
    output = match[2]
    if output is None:
        counts = Counter(filter(str.isalpha, match[1]))
        output = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    terms = [labels(term, count) for term, count in zip(texts, covered, strict=True)]
    return terms, labels(output, max(covered))


def _diagonal(tensor: GraphTensor, labels: list[str]) -> _Factor:
    """Axes with the same label become one."""
    distinct = list(dict.fromkeys(labels))
    numbers = [distinct.index(label) for label in labels]
    order = list(range(len(distinct)))
    return _Factor(tensor.moved(lambda elements: np.einsum(elements, numbers, order)), distinct)


def _contract(left: _Factor, right: _Factor, kept: set[str]) -> _Factor:
    left = left.summed_but_for(kept | set(right.labels))
    right = right.summed_but_for(kept | set(left.labels))
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in kept]
    depth = [label for label in shared if label not in kept]
    rows = [label for label in left.labels if label not in shared]
    columns = [label for label in right.labels if label not in shared]
    sizes = [(left.size_of(label), right.size_of(label)) for label in depth]
    depth_shape = [np.broadcast_shapes(*pair)[0] for pair in sizes]

    def as_matrices(factor: _Factor, own: list[str]) -> GraphTensor:
        leading = [factor.size_of(label) for label in batch]
        own_shape = [factor.size_of(label) for label in own]
        whole = factor.arranged(batch + own + depth).broadcast_to(leading + own_shape + depth_shape)
        return whole.reshape(*leading, math.prod(own_shape), math.prod(depth_shape))

    product = matmul(as_matrices(left, rows), as_matrices(right, columns).mT)
    shape = [*product.shape[:-2], *map(left.size_of, rows), *map(right.size_of, columns)]
    return _Factor(product.reshape(*shape), batch + rows + columns)
