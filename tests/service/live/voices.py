"""Small audio models whose right output is plain."""

import json

import numpy as np
from onnx import parser

from tests.service.api import ok

HOP = 64


def _model(body, output_size, **audio):
    """From a frame of 128 samples. Its state counts the frames."""
    model = parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 17]>
        voice (float[1, 128] frame, float[1, 1] count) => (float[1, {output_size}] out,
                                                          float[1, 1] next)
        <float one = {{1}}> {{
            next = Add(count, one)
            {body}
        }}""")
    return model, {"audio": {"rate": 16_000, "frame": 128, "hop": HOP, **audio}}


def echo():
    """Gives its input back."""
    body = "same = Div(next, next)\n out = Mul(frame, same)"
    return _model(body, 128, window="sqrt_hann", output="samples")


def meter():
    """Gives each frame's sum, plus its number."""
    return _model("sum = ReduceSum(frame)\n out = Add(sum, count)", 1)


def metered(samples):
    hops = np.pad(samples, (HOP, -len(samples) % HOP)).reshape(-1, HOP).sum(axis=1)
    return hops[:-1] + hops[1:] + np.arange(len(hops) - 1)


def serve(api, name, voice):
    model, descriptor = voice
    query = {"descriptor": json.dumps(descriptor)}
    ok(api.http.put(f"/v1/cells/{name}", params=query, content=model.SerializeToString()))
