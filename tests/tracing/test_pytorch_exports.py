"""Streaming models as people write them, through both of PyTorch's exporters."""

import io
import warnings

import numpy as np
import onnx
import pytest

from tests import optional
from tests.tracing.checks import assert_matches_onnx_runtime

torch = optional.module("torch")
nn = torch.nn
F = torch.nn.functional

pytestmark = pytest.mark.slow


class CausalConvolutions(nn.Module):
    shapes = ((1, 4, 1), (1, 4, 4), (1, 8, 2))

    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 16, 3, dilation=2))
        self.second = nn.Conv1d(8, 8, 3, groups=8)
        self.norm = nn.GroupNorm(2, 8)

    def forward(self, x, first_past, second_past):
        first = torch.cat([first_past, x], 2)
        second = torch.cat([second_past, F.glu(self.first(first), 1)], 2)
        return F.mish(self.norm(self.second(second))), first[..., 1:], second[..., 1:]


class SpectralUNet(nn.Module):
    shapes = ((1, 2, 1, 17), (1, 2, 1, 17), (1, 9, 4))

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(2, 4, (2, 3), (1, 2), (0, 1)), nn.BatchNorm2d(4))
        self.gru = nn.GRU(4, 4, batch_first=True)
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 2, (1, 3), (1, 2), (0, 1)), nn.PReLU(2))

    def forward(self, x, past, h):
        skip = F.elu(self.down(torch.cat([past, x], 2)))
        y, h = self.gru(skip[0].permute(2, 1, 0), h)
        y = y.permute(2, 1, 0)[None]
        return x * self.up(torch.cat([y, skip], 1)).sigmoid(), x + 0, h


class CachedAttention(nn.Module):
    shapes = ((1, 2, 8), (1, 5, 8))

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm = nn.LayerNorm(8)

    def forward(self, x, cache):
        keys = torch.cat([cache, x], 1)
        future = torch.ones(2, 7, dtype=torch.bool).triu(6)
        y, _ = self.attention(x, keys, keys, attn_mask=future, need_weights=False)
        y = F.scaled_dot_product_attention(y[None], y[None], y[None], is_causal=True)[0]
        return F.gelu(self.norm(x + y), approximate="tanh"), keys[:, 2:]


class SelectiveStateSpace(nn.Module):
    shapes = ((1, 6), (1, 6, 3), (1, 6, 4))

    def __init__(self):
        super().__init__()
        self.taps = nn.Parameter(torch.randn(6, 3))
        self.log_decay = nn.Parameter(torch.randn(6, 4))
        self.project = nn.Linear(6, 14)

    def forward(self, x, window, state):
        window = torch.roll(window, -1, -1)
        window[:, :, -1] = x
        x = F.silu((window * self.taps).sum(-1))
        step, b, c = self.project(x).split([6, 4, 4], -1)
        step = F.softplus(step)
        decay = torch.exp(torch.einsum("bd,dn->bdn", step, -self.log_decay.exp()))
        state = state * decay + torch.einsum("bd,bn,bd->bdn", step, b, x)
        y = torch.einsum("bdn,bn->bd", state, c)
        return y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-5), window, state


class CharacterModel(nn.Module):
    shapes = ((2, 1), (2, 2, 6), (2, 2, 6))
    takes_ids = True

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4, padding_idx=0)
        self.lstm = nn.LSTM(9, 6, 2, batch_first=True)
        self.head = nn.Linear(6, 5)

    def forward(self, ids, h, c):
        x = torch.cat([self.embedding(ids), F.one_hot(ids, 5).float()], -1)
        y, (h, c) = self.lstm(x * (ids != 0)[..., None], (h, c))
        scores = self.head(y).log_softmax(-1)
        return scores, scores.argmax(-1), scores.topk(2).indices, h, c


class KeywordSpotter(nn.Module):
    shapes = ((1, 96), (1, 1, 6))

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32))
        self.register_buffer("mel", torch.rand(6, 17))
        self.norm = nn.InstanceNorm1d(6, affine=True)
        self.gru = nn.GRU(6, 6)

    def forward(self, samples, h):
        spectrum = torch.stft(samples, 32, 16, window=self.window, return_complex=False)
        features = self.norm(torch.log10(self.mel @ spectrum.square().sum(-1) + 1e-3))
        pooled = F.avg_pool1d(features, 3, 2, 1) + F.max_pool1d(features, 3, 2, 1)
        y, h = self.gru(pooled.permute(2, 0, 1), h)
        return F.adaptive_avg_pool1d(y.permute(1, 2, 0), 1).softmax(1), h


class Policy(nn.Module):
    shapes = ((3, 5), (3, 1), (3, 6), (3, 6))

    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(5, 6)
        self.head = nn.Sequential(nn.Linear(6, 4), nn.SELU(), nn.Linear(4, 4), nn.Hardtanh())

    def forward(self, seen, done, h, c):
        h = h.masked_fill(done > 0, 0)
        h, c = self.cell(F.normalize(seen).clamp(-0.5, 0.5), (h, torch.where(done > 0, 0, c)))
        mean, log_deviation = self.head(h).chunk(2, -1)
        return mean.tanh(), log_deviation.exp(), h, c


class Forecaster(nn.Module):
    shapes = ((2, 6, 3), (2, 4))

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 4)
        self.head = nn.Linear(4, 3)

    def forward(self, x, h):
        centre = x.mean(1, keepdim=True)
        spread = x.std(1, keepdim=True)
        steps = []
        for row in ((x - centre) / spread).unbind(1):
            h = self.cell(row, h)
            steps.append(F.leaky_relu(self.head(h)))
        return torch.stack(steps, 1).cumsum(1).flip(1) * spread + centre, h


class Vocoder(nn.Module):
    shapes = ((1, 4, 3), (1, 4, 2))

    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose1d(4, 4, 8, 4, 2)
        self.out = nn.Conv1d(4, 1, 5, padding=2, padding_mode="reflect")

    def forward(self, x, past):
        x = torch.cat([past, x], 2)
        y = self.up(x) + F.interpolate(x, scale_factor=4.0)
        y = y + F.interpolate(x, size=20, mode="linear") + x.repeat_interleave(4, 2)
        return self.out(y + y.sin().square()), x[..., -2:]


class PhaseEnhancer(nn.Module):
    shapes = ((1, 9, 2), (2, 1, 5), (1, 9))

    def __init__(self):
        super().__init__()
        self.across = nn.LSTM(3, 5, bidirectional=True, batch_first=True)
        self.mask = nn.Sequential(nn.Linear(10, 1), nn.Hardsigmoid())

    def forward(self, spectrum, h, level):
        real, imaginary = spectrum.unbind(-1)
        size = spectrum.norm(dim=-1).pow(0.3)
        phase = torch.atan2(imaginary, real)
        level = torch.lerp(level, size, 0.1)
        features = torch.stack([size / (level.abs() + 1), phase, size.log1p()], -1)
        y, (h, _) = self.across(features, (h, torch.zeros_like(h)))
        size = size * self.mask(y).squeeze(-1)
        return torch.stack([size * phase.cos(), size * phase.sin()], -1), h, level


class ConvolutionalLstm(nn.Module):
    shapes = ((1, 2, 4, 4), (1, 4, 4, 4), (1, 4, 4, 4))

    def __init__(self):
        super().__init__()
        self.gates = nn.Conv2d(6, 16, 3, padding="same")
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.Hardswish())

    def forward(self, x, h, c):
        i, f, o, g = self.gates(torch.cat([x, h], 1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return F.pixel_shuffle(h * self.excite(h), 2), h, c


class RingBuffer(nn.Module):
    """Its place in the buffer is an integer state."""

    shapes = ((1,), (1, 3), (5, 3))
    takes_ids = True

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(3, 3)

    def forward(self, count, x, ring):
        ring = ring.index_copy(0, count % 5, x)
        is_empty = torch.arange(5) > count
        scores = (self.query(x) @ ring.T).masked_fill(is_empty, float("-inf"))
        oldest = ring[(count + 1) % 5]
        return scores.softmax(-1) @ ring - oldest, count + 1, ring


class Fourier(nn.Module):
    """Only the newer exporter has these transforms."""

    shapes = ((1, 32), (1, 32))

    def __init__(self):
        super().__init__()
        self.gain = nn.Linear(33, 33)

    def forward(self, x, past):
        spectrum = torch.view_as_real(torch.fft.rfft(torch.cat([past, x], 1)))
        spectrum = spectrum * self.gain(spectrum.norm(dim=-1)).sigmoid()[..., None]
        return torch.fft.irfft(torch.view_as_complex(spectrum)), x + 0


MODULES = [CausalConvolutions, SpectralUNet, CachedAttention, SelectiveStateSpace, CharacterModel]
MODULES += [KeywordSpotter, Policy, Forecaster, Vocoder, PhaseEnhancer, ConvolutionalLstm]
MODULES += [RingBuffer]
CASES = [(kind, exporter) for kind in MODULES for exporter in ("legacy", "dynamo")]


def exported(module, inputs, exporter):
    with warnings.catch_warnings(action="ignore"):
        if exporter == "dynamo":
            return torch.onnx.export(module, inputs, dynamo=True, verbose=False).model_proto
        file = io.BytesIO()
        torch.onnx.export(module, inputs, file, dynamo=False)
        return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize(("kind", "exporter"), [*CASES, (Fourier, "dynamo")])
def test_export_is_compiled_and_right(kind, exporter):
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in kind.shapes]
    if getattr(kind, "takes_ids", False):
        inputs[0] = torch.randint(1, 4, kind.shapes[0])
    model = exported(kind().eval(), tuple(inputs), exporter)
    names = [value.name for value in model.graph.input]
    assert_matches_onnx_runtime(model, dict(zip(names, map(np.asarray, inputs), strict=True)))
