"""`serve --device cuda`, in numba's simulator."""

import numpy as np
import pytest

from tests import factories, optional, reference
from tests.engine.cases import dense
from tests.engine.checks import assert_close, only, outputs
from tests.service.api import ok, refused

pytestmark = pytest.mark.slow


def test_forward_is_served_and_the_rest_is_refused_by_name(start_server):
    optional.module("numba_cuda")
    api = start_server("--device", "cuda", env={"NUMBA_ENABLE_CUDASIM": "1"}).api
    descriptor = factories.descriptor("gru", 3, 4)
    weights, inputs = factories.weights(descriptor), factories.inputs(descriptor, 2, 2, ragged=True)
    ok(api.create("gru", descriptor))
    ok(api.upload("gru", weights))
    reply = ok(api.forward("gru", **inputs))
    expected = outputs(reference.forward(descriptor, weights, **inputs))
    assert_close(only(reply, "y", "h_n"), only(expected, "y", "h_n"))

    gradient = {"dy": np.ones_like(reply["y"]), "version": reply["version"]}
    refusals = {
        "streams": api.open("gru", "one"),
        "backward": api.send("POST", "gru/backward", inputs | gradient),
        "int8": api.create("narrow", descriptor.replace(dtype="int8")),
        "layers": api.create("headed", descriptor.replace(output_layers=[dense(4, 2)])),
    }
    for name, response in refusals.items():
        refused(response, 422, "unsupported", f"'cuda' does not run {name}")


def test_a_stored_cell_that_the_device_lacks_is_refused_by_name(start_server):
    optional.module("numba_cuda")
    descriptor = factories.descriptor("gru", 3, 4).replace(dtype="int8")
    on_cpu = start_server()
    ok(on_cpu.api.create("narrow", descriptor))
    ok(on_cpu.api.upload("narrow", factories.weights(descriptor)))
    on_cpu.stop()
    api = start_server("--device", "cuda", env={"NUMBA_ENABLE_CUDASIM": "1"}).api
    response = api.forward("narrow", **factories.inputs(descriptor, 2, 2))
    refused(response, 422, "unsupported", "'cuda' does not run int8")
