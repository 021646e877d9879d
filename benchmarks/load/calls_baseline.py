"""The hand-made voice server: a FastAPI WebSocket, numpy's FFT and ONNX Runtime.

Run as `python -m benchmarks.load.calls_baseline PORT`. It answers at the paths of our live sockets.
"""

import sys
from collections.abc import Callable
from functools import cache

import numpy as np
from fastapi import FastAPI, WebSocket

from benchmarks.load import baseline
from benchmarks.real_models import DTLN, SILERO

FRAME = 512
WINDOW = np.sqrt(np.hanning(FRAME + 1)[:-1]).astype(np.float32)

Hop = Callable[[np.ndarray], np.ndarray]  # from a hop of samples to its output


@cache
def session(folder: str, file: str):
    return baseline.one_thread_session(SILERO.folder.parent / folder / file)


def zeros(model, index: int) -> np.ndarray:
    return np.zeros(model.get_inputs()[index].shape, np.float32)


def overlapped(hop: int, clean: Callable[[np.ndarray], np.ndarray]) -> Hop:
    """Framing and overlap-add around a function of one frame."""
    frame = np.zeros(FRAME, np.float32)
    overlap = np.zeros(FRAME, np.float32)

    def step(samples: np.ndarray) -> np.ndarray:
        frame[:-hop] = frame[hop:]
        frame[-hop:] = samples
        overlap[:-hop] = overlap[hop:]
        overlap[-hop:] = 0
        overlap[:] += clean(frame)
        return overlap[:hop]

    return step


def gtcrn() -> Hop:
    model = session("gtcrn", "gtcrn_simple.onnx")
    names = [each.name for each in model.get_inputs()]
    states = [zeros(model, index) for index in (1, 2, 3)]

    def clean(frame: np.ndarray) -> np.ndarray:
        mix = np.fft.rfft(frame * WINDOW).view(np.float32).reshape(1, -1, 1, 2)
        enhanced, *states[:] = model.run(None, dict(zip(names, [mix, *states], strict=True)))
        return np.fft.irfft(enhanced.ravel().view(np.complex64)) * WINDOW

    return overlapped(256, clean)


def dtln_stage(file: str) -> Callable[[np.ndarray], np.ndarray]:
    model = session(DTLN.folder_name, file)
    x_name, state_name = (each.name for each in model.get_inputs())
    feed = {state_name: zeros(model, 1)}

    def run(x: np.ndarray) -> np.ndarray:
        feed[x_name] = x[None, None]
        out, feed[state_name] = model.run(None, feed)
        return out[0, 0]

    return run


def dtln() -> Hop:
    mask, refine = dtln_stage("model_1.onnx"), dtln_stage("model_2.onnx")

    def clean(frame: np.ndarray) -> np.ndarray:
        spectrum = np.fft.rfft(frame)
        return refine(np.fft.irfft(spectrum * mask(np.abs(spectrum))))

    return overlapped(128, clean)


def silero() -> Hop:
    model = session(SILERO.folder_name, "silero_vad.onnx")
    frame = np.zeros((1, 64 + FRAME), np.float32)  # with the end of the one before
    feed = {"input": frame, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16_000)}

    def step(samples: np.ndarray) -> np.ndarray:
        frame[0, :64] = frame[0, -64:]
        frame[0, 64:] = samples
        probability, feed["state"] = model.run(None, feed)
        return probability

    return step


# How a call begins, its hop, and the samples of output that come before its first.
MODELS = {"gtcrn": (gtcrn, 256, 256), "dtln": (dtln, 128, 384), "silero": (silero, 512, 0)}

app = FastAPI()


@app.websocket("/v1/cells/{name}/live")
async def live(socket: WebSocket, name: str) -> None:
    begin, hop, delay = MODELS[name]
    step = begin()
    await socket.accept()
    waiting = b""
    to_drop = 4 * delay
    async for packet in socket.iter_bytes():
        waiting += packet
        output = b""
        while len(waiting) >= 4 * hop:
            output += step(np.frombuffer(waiting, np.float32, hop)).tobytes()
            waiting = waiting[4 * hop :]
        if len(output) > to_drop:
            await socket.send_bytes(output[to_drop:])
        to_drop = max(to_drop - len(output), 0)


@app.get("/readyz")
async def ready() -> None:
    pass


if __name__ == "__main__":
    baseline.serve(app, int(sys.argv[1]))
