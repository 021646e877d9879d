"""200 generated steps: over HTTP, in this process, and by a loop in PyTorch."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

import rnncell
from benchmarks.load import servers
from benchmarks.table import Row, Table
from rnnserve.client import Client

STEPS = 200
CHARACTERS = 65
EMBEDDING = 32


class Network(torch.nn.Module):
    """An LSTM that samples characters, or that forecasts one series."""

    def __init__(self, hidden: int, is_text: bool) -> None:
        super().__init__()
        self.is_text = is_text
        self.embedding = torch.nn.Embedding(CHARACTERS, EMBEDDING) if is_text else None
        self.lstm = torch.nn.LSTM(EMBEDDING if is_text else 1, hidden)
        self.head = torch.nn.Linear(hidden, CHARACTERS if is_text else 1)

    @torch.inference_mode()
    def generate(self, x: torch.Tensor) -> torch.Tensor:
        state = None
        results = []
        for _ in range(STEPS):
            y, state = self.lstm(self.embedding(x) if self.is_text else x, state)
            x = self.head(y)
            if self.is_text:
                x = torch.multinomial(x[0].softmax(1), 1).T
            results.append(x)
        return torch.cat(results)

    def as_cell(self) -> rnncell.Cell:
        lstm = self.lstm
        table = {"vocabulary_size": CHARACTERS, "output_size": EMBEDDING}
        table |= {"type": "embedding", "weight": "embedding.weight"}
        head = {"input_size": lstm.hidden_size, "output_size": self.head.out_features}
        head |= {"type": "dense", "weight": "head.weight", "bias": "head.bias"}
        descriptor = rnncell.Descriptor(
            kind="lstm",
            input_size=lstm.input_size,
            hidden_size=lstm.hidden_size,
            input_layers=[table] if self.is_text else [],
            output_layers=[head],
        )
        cell = rnncell.Cell(descriptor, threads=1)
        weights = self.state_dict()
        cell.set_weights({name.removeprefix("lstm."): weights[name].numpy() for name in weights})
        return cell


def _milliseconds(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    """The median of each. They take turns, and the first call of each turn only warms up."""
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < deadline:
        for call, taken in zip(calls, times, strict=True):
            call()
            for _ in range(3):
                start = time.perf_counter()
                call()
                taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken) for taken in times]


def _measure(client: Client, hidden: int, is_text: bool, seconds: float) -> Row:
    network = Network(hidden, is_text)
    cell = network.as_cell()
    client.push("model", cell)
    x = np.zeros((1, 1), np.int64) if is_text else np.ones((1, 1, 1), np.float32)
    options = {"steps": STEPS, "feedback": "sample" if is_text else "value", "seed": 0}

    out = client.generate("model", x, **options).out
    np.testing.assert_array_equal(out, cell.generate(x, **options).out)
    if not is_text:
        np.testing.assert_allclose(out, network.generate(torch.from_numpy(x)), atol=1e-5)

    calls = [
        lambda: network.generate(torch.from_numpy(x)),
        lambda: cell.generate(x, **options),
        lambda: client.forward("model", x),
        lambda: client.generate("model", x, **options),
    ]
    pytorch, in_process, round_trip, over_http = _milliseconds(calls, seconds)
    return {
        "model": f"{'text' if is_text else 'forecast'}, LSTM {hidden}",
        "PyTorch ms": pytorch,
        "in process ms": in_process,
        "round trip ms": round_trip,
        "HTTP ms": over_http,
        "PyTorch / HTTP": pytorch / over_http,
        "HTTP / (in process + round trip)": over_http / (in_process + round_trip),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.generation", description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each model")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with (
        servers.process(servers.core_for_servers()) as (port, _, _),
        Client(f"http://127.0.0.1:{port}") as client,
    ):
        models = [(64, False), (128, True), (256, True)]
        rows = [_measure(client, hidden, is_text, seconds) for hidden, is_text in models]
    print(Table(f"{STEPS} generated steps", rows).markdown())


if __name__ == "__main__":
    main()
