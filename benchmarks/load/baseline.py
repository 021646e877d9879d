"""The hand-made server: FastAPI and ONNX Runtime, with state in a dict and nothing durable.

Run as `python -m benchmarks.load.baseline MODEL PORT`. It gets the server options that ours has.
"""

import gc
import os
import sys

import msgspec
import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


class Step(BaseModel):
    x: list[list[float]]


class Stepped(BaseModel):
    y: list[list[float]]


def create_app(model: str) -> FastAPI:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    width, hidden = (each.shape[2] for each in session.get_inputs()[:2])
    zero = (np.zeros((1, 1, hidden), np.float32),) * 2
    states: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    app = FastAPI()

    def advance(id: str, x: np.ndarray) -> np.ndarray:
        h, c = states.get(id, zero)
        y, h, c = session.run(None, {"x": x.reshape(-1, 1, width), "h0": h, "c0": c})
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
        y, h, c = session.run(None, {"x": x, "h0": h, "c0": c})
        rows = (state.reshape(-1, 1, 1, hidden) for state in (h, c))
        states.update(zip(ids, zip(*rows, strict=True), strict=True))
        return Response(y.tobytes())

    @app.get("/readyz")
    async def ready() -> None:
        pass

    return app


if __name__ == "__main__":
    application = create_app(sys.argv[1])
    gc.freeze()
    uvicorn.run(
        application,
        port=int(sys.argv[2]),
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,
    )
