"""Train a GRU over HTTP to predict the next character of Python's language reference.

    rnnserve serve &
    python examples/train.py

The server runs forward and backward. The loss and the optimiser are the few lines of numpy below.
"""

import argparse
import secrets
import sys
from pydoc_data.topics import topics

import numpy as np
from rich.progress import Progress

from rnnserve.client import Client, Error

ALPHABET = [chr(code) for code in range(32, 127)]
ONE_HOT = np.eye(len(ALPHABET), dtype=np.float32)
HIDDEN, STEPS, BATCH = 128, 32, 32

HEAD = {"input_size": HIDDEN, "output_size": len(ALPHABET), "weight": "head_w", "bias": "head_b"}
DESCRIPTOR = {
    "kind": "gru",
    "input_size": len(ALPHABET),
    "hidden_size": HIDDEN,
    "output_layers": [{"type": "dense", **HEAD}],
}

Weights = dict[str, np.ndarray]
rng = np.random.default_rng(0)


def encode(text: str) -> np.ndarray:
    return np.frombuffer(" ".join(text.split()).encode("ascii", "ignore"), np.uint8) - 32


def examples(text: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Random stretches of the text, and the characters that follow each of theirs."""
    places = np.arange(STEPS)[:, None] + rng.integers(len(text) - STEPS, size=count)
    return ONE_HOT[text[places]], ONE_HOT[text[places + 1]]


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def bits_per_character(logits: np.ndarray, targets: np.ndarray) -> float:
    return float(-np.log2((softmax(logits) * targets).sum(axis=-1)).mean())


class Adam:
    def __init__(self, weights: Weights, rate: float = 0.01) -> None:
        self.weights, self.rate, self.count = weights, rate, 0
        self.moments = {name: np.zeros((2, *w.shape), np.float32) for name, w in weights.items()}

    def update(self, gradients: Weights) -> None:
        self.count += 1
        rate = self.rate * (1 - 0.99**self.count) ** 0.5 / (1 - 0.9**self.count)
        for name, gradient in gradients.items():
            mean, square = self.moments[name]
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            self.weights[name] -= rate * mean / (np.sqrt(square) + 1e-8)


def train(client: Client, cell: str, updates: int) -> None:
    passages = sorted(set(topics.values()))
    text, held_out = encode(" ".join(passages[:-8])), encode(" ".join(passages[-8:]))
    test_x, test_targets = examples(held_out, 128)

    def report(moment: str) -> None:
        loss = bits_per_character(client.forward(cell, test_x).out, test_targets)
        print(f"{moment} training: {loss:.2f} bits per character of held-out text")

    layouts = client.layouts(cell)["layouts"]
    names = "w", "r", "b", "b_x", "head_w", "head_b"
    adam = Adam({n: rng.uniform(-0.1, 0.1, layouts[n]["shape"]).astype(np.float32) for n in names})
    client.set_weights(cell, adam.weights)
    report("before")
    with Progress() as bar:
        task = bar.add_task("training")
        for _ in bar.track(range(updates), task_id=task):
            x, targets = examples(text, BATCH)
            result = client.forward(cell, x, outputs=["out"])
            dout = (softmax(result.out) - targets) / (STEPS * BATCH)
            gradients = client.backward(cell, x, dout=dout, version=result.version, kind="weights")
            adam.update(gradients.weights)
            client.set_weights(cell, adam.weights)
            bar.update(task, description=f"loss {bits_per_character(result.out, targets):.2f}")
    report("after")


def continuation(client: Client, cell: str, text: str, length: int) -> str:
    with client.stream(cell) as stream:
        chunk = encode(text)
        for _ in range(length):
            logits = stream.step(ONE_HOT[chunk])[-1]
            chunk = [np.argmax(2 * logits + rng.gumbel(size=logits.shape))]  # a cautious draw
            text += ALPHABET[chunk[0]]
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--updates", type=int, default=500)
    parser.add_argument("--url")
    options = parser.parse_args()
    with Client(options.url) as client:
        cell = client.create(f"characters-{secrets.token_hex(4)}", DESCRIPTOR)["name"]
        try:
            train(client, cell, options.updates)
            print(continuation(client, cell, "The function", 160))
        finally:
            client.delete(cell)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")
