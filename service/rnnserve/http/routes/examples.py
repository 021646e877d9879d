"""The examples on /docs. They run as they stand, from the top of the page down."""

from rnncell import Descriptor, Weights

DESCRIPTOR = {"kind": "lstm", "input_size": 2, "hidden_size": 1}
NEW_CELL = {"name": "example", **DESCRIPTOR}
WEIGHTS = {
    "w": [[0.5, 1.0, -0.5, 0.25], [-1.0, 0.5, 0.75, 1.0]],
    "r": [[0.25, -0.5, 0.5, 1.0]],
    "b": [0.0, 0.0, 1.0, 0.0],
}
FORWARD = {"x": [[[1.0, 0.5]], [[-0.5, 2.0]]]}
BACKWARD = {
    **FORWARD,
    "dy": [[[0.0]], [[1.0]]],
    "version": Weights(Descriptor.model_validate(DESCRIPTOR), WEIGHTS).version,
}
OPEN_STREAM = {"ttl": 600}
STEP = {"x": [[1.0, 0.5]], "seq": 1}
STEP_MANY = {"streams": ["first"], "x": [[[-0.5, 2.0]]], "seq": [2]}
GENERATE = {**FORWARD, "steps": 3, "feedback_to": [0], "known": [[[1.0]], [[0.0]]]}
GENERATE_FROM_STREAM = {"steps": 3, "feedback_to": [0], "known": [[1.0], [0.0]]}
NEW_TOKEN = {"model": "example", "ttl": 600}
ROLLBACK = {"version": BACKWARD["version"]}
