"""The hand-made server: FastAPI and ONNX Runtime, with state in a dict and nothing durable.

Run as `python -m benchmarks.load.baseline MODEL PORT`, where MODEL is an LSTM's ONNX file, the
folder of Silero's, or a graph of fixed shapes. Such a graph is served without state if its first
input is x. It gets the server options that ours has.
"""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

# From x (T, N, C), h and c to y, h and c.
Run = Callable[[np.ndarray, np.ndarray, np.ndarray], Sequence[np.ndarray]]


class Step(BaseModel):
    x: list[list[float]]


class Stepped(BaseModel):
    y: list[list[float]]


class Sequences(BaseModel):
    x: list[list[list[float]]]


class Outputs(BaseModel):
    y: list[list[list[float]]]


def one_thread_session(model: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def _lstm(model: Path) -> tuple[Run, int, int]:
    session = one_thread_session(model)
    width, hidden = (each.shape[2] for each in session.get_inputs()[:2])
    return lambda x, h, c: session.run(None, {"x": x, "h0": h, "c0": c}), width, hidden


def _silero(folder: Path) -> tuple[Run, int, int]:
    """The makers ship a file for a single stream's frames, and one for a batch of streams."""
    single = one_thread_session(folder / "silero_vad_16k_sequence.onnx")
    batched, rate = one_thread_session(folder / "silero_vad.onnx"), np.array(16_000)

    def run(x: np.ndarray, h: np.ndarray, c: np.ndarray) -> Sequence[np.ndarray]:
        if x.shape[1] == 1:
            return single.run(None, {"input": x[:, 0], "h": h, "c": c})
        out, state = batched.run(None, {"input": x[0], "state": np.concatenate([h, c]), "sr": rate})
        return out, state[:1], state[1:]

    return run, 576, 128


def _add_forward(app: FastAPI, model: Path) -> None:
    session = one_thread_session(model)
    zeros = {each.name: np.zeros(each.shape, np.float32) for each in session.get_inputs()}
    shape, outputs = zeros["x"].shape, [session.get_outputs()[0].name]

    def run(x: np.ndarray) -> np.ndarray:
        (y,) = session.run(outputs, zeros | {"x": x.reshape(shape)})
        return y.swapaxes(1, 2).reshape(*shape[:2], -1)

    @app.post("/forward")
    async def binary(request: Request) -> Response:
        return Response(run(np.frombuffer(await request.body(), np.float32)).tobytes())

    @app.post("/forward-json")
    async def json(inputs: Sequences) -> Outputs:
        return Outputs(y=run(np.array(inputs.x, np.float32)).tolist())


def _add_streams(app: FastAPI, model: Path) -> None:
    run, width, hidden = _silero(model) if model.is_dir() else _lstm(model)
    zero = (np.zeros((1, 1, hidden), np.float32),) * 2
    states: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def advance(id: str, x: np.ndarray) -> np.ndarray:
        h, c = states.get(id, zero)
        y, h, c = run(x.reshape(-1, 1, width), h, c)
        states[id] = h, c
        return y

    @app.post("/binary/{id}")
    async def binary(id: str, request: Request) -> Response:
        return Response(advance(id, np.frombuffer(await request.body(), np.float32)).tobytes())

    @app.post("/json/{id}", response_model=None)
    async def json(id: str, step: Step) -> dict[str, object]:
        return {"y": advance(id, np.array(step.x, np.float32)).reshape(-1, hidden).tolist()}

    # With a response model, FastAPI leaves the encoding to pydantic, which is much faster.
    @app.post("/typed-json/{id}")
    async def typed_json(id: str, step: Step) -> Stepped:
        return Stepped(y=advance(id, np.array(step.x, np.float32)).reshape(-1, hidden).tolist())

    @app.post("/many")
    async def many(request: Request) -> Response:
        ids, data = msgspec.msgpack.decode(await request.body())
        x = np.frombuffer(data, np.float32).reshape(-1, len(ids), width)
        earlier = zip(*[states.get(id, zero) for id in ids], strict=True)
        h, c = (np.concatenate(part, axis=1) for part in earlier)
        y, h, c = run(x, h, c)
        rows = (state.reshape(-1, 1, 1, hidden) for state in (h, c))
        states.update(zip(ids, zip(*rows, strict=True), strict=True))
        return Response(y.tobytes())


def _add_graph_streams(app: FastAPI, model: Path) -> None:
    """For a file whose inputs and outputs after the first are its states, in the same order."""
    session = one_thread_session(model)
    frame, *state_inputs = session.get_inputs()
    names = [each.name for each in (frame, *state_inputs)]
    shape = frame.shape
    zero = [np.zeros(each.shape, np.float32) for each in state_inputs]
    states: dict[str, list[np.ndarray]] = {}

    @app.post("/binary/{id}")
    async def binary(id: str, request: Request) -> Response:
        x = np.frombuffer(await request.body(), np.float32).reshape(shape)
        feeds = dict(zip(names, [x, *states.get(id, zero)], strict=True))
        out, *states[id] = session.run(None, feeds)
        return Response(out.tobytes())


def create_app(model: Path) -> FastAPI:
    app = FastAPI()
    first = one_thread_session(model).get_inputs()[0] if model.is_file() else None
    if first is None or not isinstance(first.shape[0], int):
        _add_streams(app, model)
    elif first.name == "x":
        _add_forward(app, model)
    else:
        _add_graph_streams(app, model)

    @app.get("/readyz")
    async def ready() -> None:
        pass

    return app


def serve(application: FastAPI, port: int) -> None:
    gc.freeze()
    uvicorn.run(
        application,
        port=port,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,
    )


if __name__ == "__main__":
    serve(create_app(Path(sys.argv[1])), int(sys.argv[2]))
