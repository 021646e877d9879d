"""Whether a graph's outputs are what a cell gives: one `out`, and besides it y or final states."""

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.onnx.tracing.stack import RecurrentNodes
from rnncell.importers.onnx.tracing.tags import TagTracker, in_order, keeps_axes, places_in
from rnncell.importers.source import Array


def check_outputs(
    outputs: dict[str, Array | None], tracker: TagTracker, stack: RecurrentNodes, batch_first: bool
) -> None:
    """`outputs` holds the tags of each, or None for one that does not come from x or a state."""
    _, top = tracker.chain.parts[-1]
    cell_gives_y = top.fields["direction"] != "bidirectional_sum"  # else its y is the nodes' sum
    has_out = False
    for name, tags in outputs.items():
        try:
            if tags is None:
                raise ModelFileError("it is nothing that a cell gives")
            # A lone (batch, width) of final states is the model's answer, and so its `out`.
            may_be_states = len(outputs) > 1 or tags.ndim > 2
            if may_be_states and _is_made_of(tags, stack.final_states):
                continue
            if cell_gives_y and stack.y.is_all_of(tags):
                rows, features = stack.y.locate(tags)
            elif has_out:
                raise ModelFileError("a cell has one output besides y and its states")
            else:
                rows, features = tracker.place(tags)
                has_out = True
            if _is_shuffled(rows, features, tracker, batch_first):
                raise ModelFileError("its steps, rows or features are shuffled")
        except ModelFileError as error:
            raise ModelFileError(f"the output {name!r}: {error}") from None


def _is_made_of(tags: Array, states: list[Array]) -> bool:
    """Whether the tensor holds whole states, each in its order, and nothing else."""
    if tags.size > sum(state.size for state in states):
        return False
    held = [state for state in states if np.isin(state, tags).all()]
    if tags.size != sum(state.size for state in held):
        return False
    return all(in_order(places_in(tags, state)) for state in held)


def _is_shuffled(rows: Array, features: Array, tracker: TagTracker, batch_first: bool) -> bool:
    if not keeps_axes(rows, tracker.batch):
        return True
    width = features.max() + 1
    if in_order(rows * width + features):
        return False
    if not batch_first:
        return True
    # Where steps and sequences share one axis, a batch-first graph has the sequences outermost.
    step, sequence = np.divmod(rows, tracker.batch)
    return not in_order((sequence * tracker.steps + step) * width + features)
