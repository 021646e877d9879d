"""A cell and a graph that take the same frames, for the tests that both must come through."""

import numpy as np

import rnncell
from tests import factories
from tests.service.api import ok
from tests.service.graphs import echoing

WIDTH = 4  # of a frame


def serve_cell(api, seed):
    return api.serve("a", factories.descriptor("lstm", WIDTH, 16, num_layers=2), seed)


def serve_graph(api, seed):
    file = echoing(feedback=1 - seed / 8)
    ok(api.put_file("a", file))
    return rnncell.Graph.from_bytes(file)


def output(reply):
    return reply["out" if "out" in reply else "y"]


def undisturbed(model, x):
    """The output of new streams for x, (T, S, C), and their states by name."""
    signature = model.stream_signature
    states = np.zeros((x.shape[1], signature.state_size), np.float32)
    return model.step({model.signature.main_input: x}, states), signature.state_views(states)
