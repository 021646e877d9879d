"""PyTorch, with oneDNN and without."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from benchmarks.contenders.settings import labelled, thread_counts
from benchmarks.problem import Array, Problem
from benchmarks.timing import Contender

NAME = "PyTorch"
MODULES = {"rnn": torch.nn.RNN, "lstm": torch.nn.LSTM, "gru": torch.nn.GRU}


def forward(problem: Problem, threads: int, dtype: str = "float32") -> list[Contender]:
    """Converting and packing x are not timed."""
    module, x, states = _load(problem, dtype)
    if problem.lengths is not None:
        x = pack_padded_sequence(x, torch.tensor(problem.lengths), enforce_sorted=False)

    def read(outputs: Any) -> list[Array]:
        y, *final_states = _flatten(outputs)
        if isinstance(y, PackedSequence):
            y, _ = pad_packed_sequence(y, total_length=problem.shape.steps)
        return _arrays([y, *final_states])

    call = partial(module.forward, x, states)
    return [
        Contender(labelled(NAME, dtype), call, read, dtype, prepare)
        for prepare in _settings(problem, threads, gradients=False)
    ]


def training(problem: Problem, threads: int) -> list[Contender]:
    """Forward and backward. The outputs are dx and the weights' gradients."""
    module, x, states = _load(problem, "float32")
    wanted = [x.requires_grad_(), *map(module.get_parameter, problem.weights)]
    dy = torch.from_numpy(problem.output_gradient())

    def call() -> Sequence[torch.Tensor]:
        return torch.autograd.grad(module.forward(x, states)[0], wanted, dy)

    return [
        Contender(NAME, call, _arrays, prepare=prepare)
        for prepare in _settings(problem, threads, gradients=True)
    ]


def saved_bytes(problem: Problem) -> int:
    """What autograd keeps for backward by default, with the inputs but not the weights."""
    _configure(threads=1, onednn=True, gradients=True)
    module, x, states = _load(problem, "float32")
    saved = []

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        outputs = module.forward(x.requires_grad_(), states)
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    for tensor in *module.parameters(), *_flatten(outputs):
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def _load(problem: Problem, dtype: str) -> tuple[torch.nn.Module, Any, Any]:
    """The module, x and the initial states."""
    shape, kind = problem.shape, getattr(torch, dtype)
    module = MODULES[shape.kind](
        shape.input_size, shape.hidden_size, shape.layers, bidirectional=shape.bidirectional
    )
    module.load_state_dict({name: torch.tensor(array) for name, array in problem.weights.items()})
    x, *states = (torch.tensor(array, dtype=kind) for array in (problem.x, *problem.states))
    return module.to(kind), x, tuple(states) if shape.kind == "lstm" else states[0]


def _settings(problem: Problem, threads: int, gradients: bool) -> Iterator[Callable[[], None]]:
    # Only the LSTM has a oneDNN primitive, and its set-up outweighs a short sequence.
    may_be_faster_without = problem.shape.kind == "lstm" and problem.shape.steps <= 25
    for count in thread_counts(threads):
        for onednn in (True, False) if may_be_faster_without else (True,):
            yield partial(_configure, count, onednn, gradients)


def _configure(threads: int, onednn: bool, gradients: bool) -> None:
    torch.set_num_threads(threads)
    torch.backends.mkldnn.enabled = onednn
    torch.set_grad_enabled(gradients)


def _flatten(sequence_and_states: tuple[Any, Any]) -> list[Any]:
    sequence, states = sequence_and_states
    return [sequence, *states] if isinstance(states, tuple) else [sequence, states]


def _arrays(tensors: Sequence[torch.Tensor]) -> list[Array]:
    return [tensor.detach().float().numpy() for tensor in tensors]
