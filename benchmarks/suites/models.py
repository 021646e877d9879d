"""Whole models, one frame of each stream per call, beside ONNX Runtime on the makers' files."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.contenders import onnx_runtime, ours
from benchmarks.contenders.settings import thread_counts
from benchmarks.options import Options, on_threads
from benchmarks.problem import Array
from benchmarks.real_models import DTLN, SILERO, RealModel, silero_frames
from benchmarks.suites.forward import lead
from benchmarks.table import Row, Table
from benchmarks.timing import Contender, check_agreement, race

STREAMS = (1, 64)
HISTORY = 50  # real frames that each stream has seen before the one that is timed

# From x (N, C), h and c (L, N, K) and a thread count. The outputs are out (N, ...), h and c.
Peer = Callable[[Array, Array, Array, int], list[Contender]]


def models(options: Options) -> Iterator[Table]:
    cases: dict[RealModel, tuple[Array, Peer]] = {
        SILERO: (silero_frames(), _silero_peers),
        DTLN: (DTLN.case()["x"][:, 0], _dtln_peers),
    }
    for threads in options.threads:
        rows = [
            _row(model, *cases[model], streams, threads, options)
            for model in options.select(cases)
            for streams in STREAMS
        ]
        yield Table(on_threads("Whole models", threads), rows)


def _row(
    model: RealModel, frames: Array, peer: Peer, streams: int, threads: int, options: Options
) -> Row:
    cell = model.load(threads=threads)
    sequences = np.stack([frames[n : n + HISTORY + 1] for n in range(streams)], axis=1)
    before, x = cell.forward_time_major(sequences[:-1], None, None, None), sequences[-1:]
    h, c = before.h_n, before.c_n
    call = partial(cell.forward_time_major, x, h, c, None)
    contenders = [Contender(ours.NAME, call, lambda r: [r.out[0], r.h_n, r.c_n])]
    for count in thread_counts(threads):
        contenders += peer(x[0], h, c, count)
    check_agreement(contenders)
    seconds = race(f"{model}, {streams}", contenders, options.seconds)
    return {
        "model": str(model),
        "streams": streams,
        **{f"{name} µs a frame": value * 1e6 / streams for name, value in seconds.items()},
        "lead": lead(seconds),
    }


def _silero_peers(x: Array, h: Array, c: Array, threads: int) -> list[Contender]:
    """The makers ship a file for a batch of streams, and one for a single stream's frames."""
    batched = onnx_runtime.session(SILERO.folder / "silero_vad.onnx", threads)
    feeds = {"input": x, "state": np.concatenate([h, c]), "sr": np.array(16_000)}
    call = partial(batched.run, None, feeds)
    peers = [Contender(onnx_runtime.NAME, call, lambda r: [r[0], *np.split(r[1], 2)])]
    if len(x) == 1:
        single = onnx_runtime.session(SILERO.folder / "silero_vad_16k_sequence.onnx", threads)
        call = partial(single.run, None, {"input": x, "h": h, "c": c})
        peers.append(Contender(onnx_runtime.NAME, call, lambda r: [r[0][None], *r[1:]]))
    return peers


def _dtln_peers(x: Array, h: Array, c: Array, threads: int) -> list[Contender]:
    """The makers' file is fixed to one stream, so each stream is a call."""
    session = onnx_runtime.session(DTLN.folder / DTLN.file, threads)
    states = np.stack([h, c], axis=-1).swapaxes(0, 1).copy()  # (N, L, K, 2)
    feeds = [{"input_2": f[None, None], "input_3": s[None]} for f, s in zip(x, states, strict=True)]

    def read(results: list[list[Array]]) -> list[Array]:
        out, state = map(np.concatenate, zip(*results, strict=True))
        return [out[:, 0], *state.transpose(3, 1, 0, 2)]

    return [Contender(onnx_runtime.NAME, lambda: [session.run(None, f) for f in feeds], read)]
