"""The hand-made server for one run of any graph: its first input to its first output.

Run as `python -m benchmarks.load.graph_baseline FILE SHAPE PORT`, with a SHAPE such as 1x168x8.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from pydantic import create_model

from benchmarks.load.baseline import one_thread_session, serve


def _nested_floats(axes: int) -> Any:
    return list[_nested_floats(axes - 1)] if axes else float


def create_app(file: Path, shape: list[int]) -> FastAPI:
    session = one_thread_session(file)
    first, *states = session.get_inputs()
    zeros = {each.name: np.zeros(each.shape, np.float32) for each in states}
    main_input, outputs = first.name, [session.get_outputs()[0].name]

    def run(x: np.ndarray) -> np.ndarray:
        (y,) = session.run(outputs, zeros | {main_input: x})
        return y

    output_axes = run(np.zeros(shape, np.float32)).ndim
    Inputs = create_model("Inputs", x=(_nested_floats(len(shape)), ...))
    Outputs = create_model("Outputs", y=(_nested_floats(output_axes), ...))
    app = FastAPI()

    @app.post("/forward")
    async def binary(request: Request) -> Response:
        x = np.frombuffer(await request.body(), np.float32).reshape(shape)
        return Response(run(x).tobytes())

    @app.post("/forward-json", response_model=Outputs)
    async def json(inputs: Inputs) -> Any:
        return Outputs(y=run(np.array(inputs.x, np.float32)).tolist())

    @app.get("/readyz")
    async def ready() -> None:
        pass

    return app


if __name__ == "__main__":
    file, shape, port = sys.argv[1:]
    serve(create_app(Path(file), list(map(int, shape.split("x")))), int(port))
