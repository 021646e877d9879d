"""Make the files for the guides on forecasting and on releases, in the working directory.

    python examples/demand.py

demand.npy holds two weeks of made-up hourly readings from 100 meters, as (hours, meters, 3). The
columns are the demand, and the sine and cosine of the time of day. The two models take those
columns and give the next hour's demand. The second is the first after more training.
"""

import numpy as np

import rnncell

HIDDEN = 32
HEAD = {"input_size": HIDDEN, "output_size": 1, "weight": "head_w", "bias": "head_b"}
DESCRIPTOR = rnncell.Descriptor(
    kind="gru", input_size=3, hidden_size=HIDDEN, output_layers=[{"type": "dense", **HEAD}]
)

rng = np.random.default_rng(0)


def readings(hours: int, meters: int) -> np.ndarray:
    """Each meter has a level of its own, two peaks a day, and noise."""
    angle = np.arange(hours)[:, None] * np.full(meters, 2 * np.pi / 24)
    level = rng.uniform(0.5, 1.5, meters)
    demand = level * (1 - 0.4 * np.cos(angle) - 0.3 * np.cos(2 * angle))
    demand += rng.normal(0, 0.03, demand.shape)
    return np.stack([demand, np.sin(angle), np.cos(angle)], axis=-1, dtype=np.float32)


def train(cell: rnncell.Cell, updates: int, rate: float) -> None:
    """Descend the squared error of the next hour's demand, with momentum."""
    weights = cell.weights()
    velocities = dict.fromkeys(weights, 0.0)
    for _ in range(updates):
        batch = readings(hours=49, meters=32)
        result = cell.forward(batch[:-1], train=True)
        error = result.out - batch[1:, :, :1]
        gradients = cell.backward(result, 2 * error / error.size, kind="weights").weights()
        for name, gradient in gradients.items():
            velocities[name] = 0.9 * velocities[name] + gradient
            weights[name] -= rate * velocities[name]
        cell.set_weights(weights)


def main() -> None:
    np.save("demand.npy", readings(hours=14 * 24, meters=100))
    cell = rnncell.Cell(DESCRIPTOR)
    shapes = rnncell.weight_shapes(DESCRIPTOR)
    cell.set_weights({name: rng.normal(0, 0.2, shape) for name, shape in shapes.items()})
    for version in "v1", "v2":
        train(cell, updates=1000, rate=0.1)
        cell.save(f"demand-{version}.safetensors")
    print("wrote demand.npy, demand-v1.safetensors and demand-v2.safetensors")


if __name__ == "__main__":
    main()
