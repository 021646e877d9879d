"""The suites. Each yields its tables as it finishes them."""

from collections.abc import Callable, Iterator

from benchmarks.options import Options
from benchmarks.suites import (
    accuracy,
    binding,
    contention,
    drawn_graphs,
    epochs,
    formats,
    forward,
    graphs,
    models,
    precision,
    sequences,
    startup,
    training,
)
from benchmarks.table import Table

SUITES: dict[str, Callable[[Options], Iterator[Table]]] = {
    "forward": forward.forward,
    "tiny": forward.tiny,
    "random": forward.random,
    "ragged": forward.ragged,
    "models": models.models,
    "graphs": graphs.graphs,
    "drawn_graphs": drawn_graphs.drawn_graphs,
    "sequences": sequences.sequences,
    "training": training.training,
    "epochs": epochs.epochs,
    "binding": binding.binding,
    "formats": formats.formats,
    "precision": precision.precision,
    "accuracy": accuracy.accuracy,
    "contention": contention.contention,
    "startup": startup.startup,
}
NEED_REAL_MODELS = ("models", "graphs", "accuracy")
