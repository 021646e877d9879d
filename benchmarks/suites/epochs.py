"""Whole epochs of a PyTorch tagger, before and after `rnncell.torch.accelerate`."""

import copy
import time
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import rnncell.torch
from benchmarks.contenders import ours, pytorch
from benchmarks.options import Options, on_threads
from benchmarks.table import Row, Table
from benchmarks.timing import log

VOCABULARY = 1000
TAGS = 16
PADDING = -100  # the tag that `cross_entropy` ignores
BATCHES = 16  # in an epoch
EPOCHS = 3  # that are timed, after one that is not


class Case(NamedTuple):
    kind: str
    width: int  # of the embedding and of the state
    layers: int
    bidirectional: bool
    batch: int  # the most rows. Each batch has from half as many to this many.
    steps: int  # the most steps, likewise
    packed: bool  # or padded, where PyTorch's LSTM runs on oneDNN

    def __str__(self) -> str:
        directions = " bi" if self.bidirectional else ""
        form = "packed" if self.packed else "padded"
        sizes = f"K{self.width} T{self.steps} N{self.batch} L{self.layers}"
        return f"{self.kind} {sizes}{directions}, {form}"


CASES = [
    Case(kind, *sizes, packed)
    for kind in ("gru", "lstm")
    for sizes in [(64, 1, False, 16, 100), (128, 2, True, 16, 50), (256, 1, False, 32, 50)]
    for packed in (True, False)
]


class Batch(NamedTuple):
    ids: torch.Tensor  # (N, T)
    tags: torch.Tensor  # (N, T)
    lengths: torch.Tensor


class Tagger(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.packed = case.packed
        self.embedding = nn.Embedding(VOCABULARY, case.width)
        self.rnn = pytorch.MODULES[case.kind](
            case.width, case.width, case.layers, batch_first=True, bidirectional=case.bidirectional
        )
        self.head = nn.Linear(case.width * (1 + case.bidirectional), TAGS)

    def forward(self, batch: Batch) -> torch.Tensor:
        """The loss."""
        x = self.embedding(batch.ids)
        if self.packed:
            y = self.rnn(_packed(x, batch))[0].data
            tags = _packed(batch.tags, batch).data
        else:
            y = self.rnn(x)[0].flatten(0, 1)
            tags = batch.tags.flatten()
        return nn.functional.cross_entropy(self.head(y), tags)


def _packed(values: torch.Tensor, batch: Batch) -> nn.utils.rnn.PackedSequence:
    return pack_padded_sequence(values, batch.lengths, batch_first=True, enforce_sorted=False)


def epochs(options: Options) -> Iterator[Table]:
    for threads in options.threads:
        torch.set_num_threads(threads)
        with torch.enable_grad(), torch.backends.mkldnn.flags(enabled=True, allow_tf32=None):
            rows = [_time(case) for case in options.select(CASES)]
        table = Table(on_threads(f"An epoch of {BATCHES} batches", threads), rows)
        table.summarize("lead", "GRU", lambda row: row["model"].startswith("gru"))
        table.summarize("lead", "LSTM", lambda row: row["model"].startswith("lstm"))
        yield table


def _time(case: Case) -> Row:
    """Both train on the same batches, in turns. Each epoch has new ones, of new sizes."""
    torch.manual_seed(0)
    original = Tagger(case)
    models = {ours.NAME: rnncell.torch.accelerate(copy.deepcopy(original)), pytorch.NAME: original}
    optimisers = {name: torch.optim.Adam(model.parameters()) for name, model in models.items()}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(1 + EPOCHS):
        batches = [_random_batch(case) for _ in range(BATCHES)]
        losses = []
        for name, model in models.items():
            began = time.perf_counter()
            losses.append(_train(model, optimisers[name], batches))
            times[name].append(time.perf_counter() - began)
        torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    seconds = {name: median(each[1:]) for name, each in times.items()}
    log.info("%s: %s", case, seconds)
    return {
        "model": str(case),
        **{f"{name} ms": 1e3 * value for name, value in seconds.items()},
        "lead": seconds[pytorch.NAME] / seconds[ours.NAME],
    }


def _random_batch(case: Case) -> Batch:
    rows = int(torch.randint(case.batch // 2, case.batch + 1, ()))
    steps = int(torch.randint(case.steps // 2, case.steps + 1, ()))
    lengths = torch.randint(steps // 4, steps + 1, (rows,))
    sequences = [torch.randint(VOCABULARY, (length,)) for length in lengths.tolist()]
    tags = [ids % TAGS for ids in sequences]
    return Batch(
        ids=pad_sequence(sequences, batch_first=True),
        tags=pad_sequence(tags, batch_first=True, padding_value=PADDING),
        lengths=lengths,
    )


def _train(model: Tagger, optimiser: torch.optim.Optimizer, batches: list[Batch]) -> list[float]:
    losses = []
    for batch in batches:
        optimiser.zero_grad()
        loss = model(batch)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses
