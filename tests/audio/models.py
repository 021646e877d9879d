"""Small models whose outputs depend on all their earlier frames."""

import numpy as np
import onnx
import onnx.parser

import rnncell


def parsed(text, opset=13):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]>\n{text}')


def smoother(size, out_size=None, opset=13):
    """y is the first `out_size` numbers of tanh(x + earlier / 2)."""
    out_size = out_size or size
    return parsed(
        f"""smoother (float[1, {size}] x, float[1, {size}] level)
            => (float[1, {out_size}] y, float[1, {size}] next_level)
        <float half = {{0.5}}, int64[1] start = {{0}}, int64[1] stop = {{{out_size}}},
         int64[1] axis = {{1}}>
        {{
            kept = Mul(level, half)
            sum = Add(x, kept)
            next_level = Tanh(sum)
            y = Slice(next_level, start, stop, axis)
        }}""",
        opset,
    )


def graph_of(model, **audio):
    descriptor = {"audio": {"rate": 8000, **audio}}
    return rnncell.Graph.from_bytes(model.SerializeToString(), descriptor, threads=1)


def noise(count, seed=0):
    return np.random.default_rng(seed).uniform(-0.3, 0.3, count).astype(np.float32)
