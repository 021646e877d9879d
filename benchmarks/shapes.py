"""The shapes that the suites time."""

import math
import random
from typing import Literal, NamedTuple

from rnncell import Descriptor


class Shape(NamedTuple):
    kind: Literal["rnn", "lstm", "gru"]
    input_size: int
    hidden_size: int
    steps: int
    batch: int
    layers: int = 1
    bidirectional: bool = False
    origin: str = ""

    def __str__(self) -> str:
        name = f"{self.kind} C{self.input_size} K{self.hidden_size} T{self.steps} N{self.batch}"
        name += f" L{self.layers}" if self.layers > 1 else ""
        name += " bi" if self.bidirectional else ""
        return name + (f" ({self.origin})" if self.origin else "")

    @property
    def descriptor(self) -> Descriptor:
        return Descriptor(
            kind=self.kind,
            input_size=self.input_size,
            hidden_size=self.hidden_size,
            num_layers=self.layers,
            direction="bidirectional" if self.bidirectional else "forward",
        )

    @property
    def weight_count(self) -> int:
        """The elements of W and R."""
        descriptor = self.descriptor
        depth = sum(scan.input_size + self.hidden_size for scan in descriptor.scans)
        return depth * len(descriptor.gates) * self.hidden_size

    @property
    def flops(self) -> int:
        """Of a forward pass's matrix products. The gate arithmetic is not counted."""
        return 2 * self.steps * self.batch * self.weight_count


FORWARD = (
    Shape("lstm", 128, 128, 1, 1, origin="Silero"),
    Shape("lstm", 128, 128, 305, 1, origin="Silero"),
    Shape("lstm", 257, 128, 1, 1, layers=2, origin="DTLN"),
    Shape("lstm", 257, 128, 200, 1, layers=2, origin="DTLN"),
    Shape("lstm", 4, 126, 720, 1, origin="NOAA"),
    Shape("lstm", 1, 32, 2048, 1),
    Shape("lstm", 64, 64, 100, 1),
    Shape("lstm", 256, 256, 50, 1, bidirectional=True, origin="GNMT"),
    Shape("lstm", 256, 256, 150, 1, origin="DeepBench"),
    Shape("lstm", 256, 256, 150, 4, origin="DeepBench"),
    Shape("lstm", 512, 512, 25, 2, origin="DeepBench"),
    Shape("lstm", 1024, 1024, 25, 1, origin="DeepBench"),
    Shape("gru", 16, 16, 100, 1),
    Shape("gru", 64, 128, 100, 4, layers=2, bidirectional=True),
    Shape("gru", 256, 256, 14, 1, origin="g2p_en"),
    Shape("gru", 512, 512, 1, 1, origin="DeepBench"),
    Shape("gru", 1024, 1024, 25, 2),
    Shape("rnn", 32, 32, 672, 1, origin="DeepBench"),
    Shape("rnn", 64, 64, 96, 1, origin="DeepBench"),
    Shape("rnn", 512, 512, 50, 4),
    Shape("gru", 256, 256, 14, 8, origin="g2p_en"),
    Shape("lstm", 32, 32, 100, 32),
    Shape("lstm", 128, 128, 1, 64, origin="Silero"),
    Shape("lstm", 256, 256, 50, 16),
    Shape("lstm", 40, 256, 40, 16, layers=3),
    Shape("lstm", 512, 512, 25, 64, origin="DeepBench"),
    Shape("lstm", 1024, 1024, 25, 16, origin="DeepBench"),
    Shape("gru", 128, 128, 50, 16, bidirectional=True),
    Shape("gru", 512, 256, 50, 168, origin="LIBXSMM"),
    Shape("gru", 512, 512, 1, 32, origin="DeepBench"),
    Shape("rnn", 128, 128, 50, 64),
    Shape("rnn", 1024, 1024, 25, 32),
)

TINY_AND_ODD = (
    Shape("lstm", 4, 4, 100, 1),
    Shape("gru", 8, 4, 33, 100, bidirectional=True),
    Shape("gru", 8, 8, 1, 33),
    Shape("gru", 8, 16, 100, 8),
    Shape("lstm", 12, 12, 50, 64),
    Shape("rnn", 6, 6, 200, 20),
    Shape("lstm", 13, 17, 100, 1),
    Shape("gru", 39, 65, 77, 3),
    Shape("rnn", 50, 99, 60, 7),
    Shape("lstm", 129, 257, 31, 1),
    Shape("gru", 300, 333, 19, 17),
)

RAGGED = (
    Shape("gru", 256, 256, 14, 8),
    Shape("lstm", 64, 64, 100, 32),
    Shape("lstm", 256, 256, 50, 16),
    Shape("gru", 128, 128, 50, 64, layers=2, bidirectional=True),
)

TRAINING = (
    Shape("lstm", 4, 126, 720, 1, origin="NOAA"),
    Shape("lstm", 32, 32, 100, 32),
    Shape("lstm", 128, 128, 50, 16, layers=2, bidirectional=True),
    Shape("lstm", 256, 256, 50, 32),
    Shape("lstm", 512, 512, 25, 16, origin="DeepBench"),
    Shape("gru", 64, 64, 100, 4),
    Shape("gru", 256, 256, 14, 8, origin="g2p_en"),
    Shape("gru", 256, 256, 50, 32),
    Shape("rnn", 64, 64, 100, 16),
    Shape("rnn", 256, 256, 50, 32),
)

SINGLE_STEPS = (
    Shape("lstm", 128, 128, 1, 1, origin="Silero"),
    Shape("gru", 32, 32, 1, 1),
    Shape("lstm", 128, 128, 1, 16),
)

FORMATS = (Shape("lstm", 128, 128, 50, 1), Shape("lstm", 128, 128, 10, 128))

PRECISION = (
    Shape("lstm", 128, 128, 1, 1, origin="Silero"),
    Shape("lstm", 257, 128, 200, 1, layers=2, origin="DTLN"),
    Shape("lstm", 256, 256, 150, 1, origin="DeepBench"),
    Shape("lstm", 512, 512, 25, 4, origin="DeepBench"),
    Shape("lstm", 1024, 1024, 25, 1, origin="DeepBench"),
    Shape("lstm", 256, 256, 50, 16),
    Shape("lstm", 512, 512, 25, 64, origin="DeepBench"),
    Shape("gru", 512, 512, 50, 1),
    Shape("gru", 256, 256, 50, 32),
    Shape("rnn", 512, 512, 25, 16),
)

CONTENTION = (
    Shape("lstm", 128, 128, 200, 1, layers=2),
    Shape("lstm", 256, 256, 150, 1),
    Shape("lstm", 512, 512, 25, 2),
    Shape("gru", 128, 128, 50, 16, bidirectional=True),
    Shape("lstm", 256, 256, 25, 64),
)

FIRST_CELLS = tuple(Shape(kind, 128, 128, 1, 1) for kind in ("lstm", "gru", "rnn"))

WEIGHT_SETS = (Shape("lstm", 128, 128, 1, 1), Shape("lstm", 1024, 1024, 1, 1))


def drawn(seed: int, count: int) -> list[Shape]:
    """Shapes with log-uniform sizes. Those of more than 4 GFLOP are drawn again."""
    rng = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    shapes: list[Shape] = []
    while len(shapes) < count:
        shape = Shape(
            kind=rng.choice(["lstm", "gru", "rnn"]),
            input_size=size(4, 1024),
            hidden_size=size(16, 1024),
            steps=size(1, 300),
            batch=rng.choice([size(1, 4), size(5, 128)]),
            layers=rng.choice([1, 1, 2, 3]),
            bidirectional=rng.random() < 0.25,
        )
        if shape.flops <= 4e9:
            shapes.append(shape)
    return shapes
