"""Kinds of streaming network, whose sizes are drawn at random.

Each takes a frame and its states, and gives an output and the next states. Every tensor has the
batch on its first axis.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

Draw = Callable[[int, int], int]  # gives a size between two bounds


class Streaming(nn.Module):
    frame: tuple[int, ...]
    states: list[tuple[int, ...]]


def _step(layer: nn.GRU, x: Tensor, h: Tensor) -> Tensor:
    return layer(x[None], h[None])[0][0]


class Suppressor(Streaming):
    """Dense layers around two GRUs, which give a mask for a spectrum."""

    def __init__(self, size: Draw) -> None:
        super().__init__()
        bins, units, dense = size(32, 257), size(32, 400), size(32, 600)
        self.frame, self.states = (bins,), [(units,), (units,)]
        self.before = nn.Sequential(nn.Linear(bins, units), nn.ReLU())
        self.first, self.second = nn.GRU(units, units), nn.GRU(units, units)
        self.after = nn.Sequential(nn.Linear(units, dense), nn.ReLU(), nn.Linear(dense, bins))

    def forward(self, x: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        first = _step(self.first, self.before(torch.log(x * x + 0.01)), first)
        second = _step(self.second, first, second)
        return x * self.after(second).sigmoid(), first, second


class KeywordSpotter(Streaming):
    """A separable convolution over a history of frames, and a GRU."""

    def __init__(self, size: Draw) -> None:
        super().__init__()
        bands, channels, taps, units = size(13, 80), size(16, 128), size(3, 9), size(16, 128)
        self.frame, self.states = (bands,), [(bands, taps - 1), (units,)]
        self.convolution = nn.Sequential(
            nn.Conv1d(bands, bands, taps, groups=bands),
            *(nn.Conv1d(bands, channels, 1), nn.BatchNorm1d(channels), nn.Hardswish()),
        )
        self.recurrent = nn.GRU(channels, units)
        self.head = nn.Sequential(nn.Linear(units, size(2, 35)), nn.Softmax(-1))

    def forward(self, x: Tensor, history: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        window = torch.cat([history, x[..., None]], -1)
        h = _step(self.recurrent, self.convolution(window)[..., 0], h)
        return self.head(h), window[..., 1:], h


class Policy(Streaming):
    """A controller, whose LSTM the exporter writes out in plain operators."""

    def __init__(self, size: Draw) -> None:
        super().__init__()
        senses, dense, units = size(4, 100), size(16, 256), size(16, 256)
        self.frame, self.states = (senses,), [(units,), (units,)]
        self.before = nn.Sequential(nn.Linear(senses, dense), nn.LayerNorm(dense), nn.ELU())
        self.recurrent = nn.LSTMCell(dense, units)
        self.head = nn.Sequential(nn.Linear(units, size(2, 24)), nn.Tanh())

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        h, c = self.recurrent(self.before(x.clamp(-5, 5)), (h, c))
        return self.head(h), h, c


class StateSpace(Streaming):
    """One step of a selective state-space block."""

    def __init__(self, size: Draw) -> None:
        super().__init__()
        width, self.order = size(16, 192), size(4, 16)
        inner = 2 * width
        self.frame, self.states = (width,), [(inner, 3), (inner, self.order)]
        self.widen, self.narrow = nn.Linear(width, 2 * inner), nn.Linear(inner, width)
        self.taps = nn.Parameter(torch.randn(inner, 4) / 2)
        self.rates = nn.Parameter(-torch.rand(inner, self.order))
        self.select = nn.Linear(inner, 2 * self.order)
        self.pace = nn.Sequential(nn.Linear(inner, 8), nn.Linear(8, inner), nn.Softplus())

    def forward(self, x: Tensor, history: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        normal = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)
        u, gate = self.widen(normal).chunk(2, -1)
        window = torch.cat([history, u[..., None]], -1)
        u = functional.silu((window * self.taps).sum(-1))
        b, c = self.select(u)[:, None].split(self.order, -1)
        pace = self.pace(u)[..., None]
        state = state * torch.exp(pace * self.rates) + pace * b * u[..., None]
        y = ((state * c).sum(-1) + u) * functional.silu(gate)
        return x + self.narrow(y), window[..., 1:], state


class Nowcaster(Streaming):
    """A convolutional GRU on a small grid."""

    def __init__(self, size: Draw) -> None:
        super().__init__()
        grid, channels = (size(4, 16), size(4, 16)), size(4, 24)
        self.frame, self.states = (2, *grid), [(channels, *grid)]
        self.gates = nn.Conv2d(2 + channels, 2 * channels, 3, padding=1)
        self.candidate = nn.Conv2d(2 + channels, channels, 3, padding=1)
        self.head = nn.Conv2d(channels, 2, 1)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        reset, update = self.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
        h = h + update * (self.candidate(torch.cat([x, reset * h], 1)).tanh() - h)
        return self.head(h), h


class DualPath(Streaming):
    """A BiGRU across a frame's bands, and then a GRU over time for each band."""

    def __init__(self, size: Draw) -> None:
        super().__init__()
        bands, width = size(8, 40), size(8, 48)
        self.frame, self.states = (2, 4 * bands), [(bands, width)]
        self.encode = nn.Sequential(nn.Conv1d(2, width, 8, 4, 2), nn.PReLU(width))
        self.across = nn.GRU(width, width, batch_first=True, bidirectional=True)
        self.join = nn.Sequential(nn.Linear(2 * width, width), nn.LayerNorm(width))
        self.along = nn.GRU(width, width)
        self.decode = nn.ConvTranspose1d(width, 2, 8, 4, 2)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        z = self.encode(x).transpose(1, 2)
        z = z + self.join(self.across(z)[0])
        h = _step(self.along, z.flatten(0, 1), h.flatten(0, 1)).reshape(h.shape)
        return x * self.decode((z + h).transpose(1, 2)).tanh(), h


class Attender(Streaming):
    """A GRU that attends to its own latest outputs."""

    def __init__(self, size: Draw) -> None:
        super().__init__()
        features, units, reach = size(1, 32), size(16, 192), size(8, 64)
        self.frame, self.states = (features,), [(units,), (reach, units)]
        self.recurrent = nn.GRUCell(features, units)
        self.query = nn.Linear(units, units)
        self.head = nn.Sequential(
            nn.Linear(2 * units, units), nn.GELU(), nn.Linear(units, features)
        )

    def forward(self, x: Tensor, h: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
        h = self.recurrent(x, h)
        memory = torch.cat([memory[:, 1:], h[:, None]], 1)
        weights = (memory @ self.query(h)[..., None]).softmax(1)
        context = (weights.transpose(1, 2) @ memory)[:, 0]
        return self.head(torch.cat([h, context], -1)), h, memory


KINDS: list[Callable[[Draw], Streaming]] = [
    Suppressor,
    KeywordSpotter,
    Policy,
    StateSpace,
    Nowcaster,
    DualPath,
    Attender,
]
