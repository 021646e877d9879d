"""The recurrent nodes: what each must be given, and the tags of its y and final states."""

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.onnx import recurrent
from rnncell.importers.onnx.graph import FoldedGraph
from rnncell.importers.onnx.tracing.call import NodeCall
from rnncell.importers.onnx.tracing.tags import TagRange, TagTracker, in_order
from rnncell.importers.source import Array, Draft

_SEQUENCE_LENS = 4  # its place among a recurrent node's inputs


class RecurrentNodes:
    """Follows a graph's recurrent nodes, bottom first.

    `lengths` are the values that the trace gives the graph's lengths input, if it has one.
    `state_inputs` are the tags of its state inputs.
    """

    def __init__(
        self, graph: FoldedGraph, tracker: TagTracker, lengths: Array | None, state_inputs: Array
    ) -> None:
        self._graph = graph
        self._tracker = tracker
        self._lengths = lengths
        self._unused_states = state_inputs
        self.y = TagRange(0, 0, 0)  # of the top node so far
        self.final_states: list[Array] = []  # h and c of each node and direction, as (N, K) tags
        self.saw_steps = False  # whether the first node took x's steps for steps

    def add(self, call: NodeCall) -> list[Array]:
        """Add the node to the chain. Returns the tags of its Y, Y_h and Y_c."""
        batch_first = bool(call.attribute("layout"))
        order = self._batch_order(call, batch_first)
        self.saw_steps = True
        self._take_lengths(call.optional(_SEQUENCE_LENS), order)
        for role, name in recurrent.named_inputs(call.node).items():
            if role in ("initial_h", "initial_c"):
                self._take_state(call, role, name, order, batch_axis=0 if batch_first else 1)

        part = recurrent.draft(call.node, self._graph)
        self._tracker.chain.add_recurrent(call.node.name, part)
        y, h, c = self._new_results(part)

        y = y[:, order].swapaxes(0, 1)
        results = [y, h[order], c[order]]  # (N, T, D, K), (N, D, K), (N, D, K)
        if batch_first:
            return results
        return [np.moveaxis(tags, 0, -2) for tags in results]  # (T, D, N, K), (D, N, K), (D, N, K)

    def _batch_order(self, call: NodeCall, batch_first: bool) -> Array:
        """Which of x's sequences stands at each place. Packing sorts them by their length."""
        steps = self._tracker.steps
        batch = self._tracker.batch
        rows = self._tracker.frames(call.tags())
        if batch_first:
            rows = rows.T
        order: Array = rows[0]
        expected = np.arange(steps)[:, None] * batch + order
        if rows.shape != (steps, batch) or (rows != expected).any():
            raise ModelFileError("it does not take the input's steps in their order")
        return order

    def _take_lengths(self, given: Array | None, order: Array) -> None:
        """`given` must be the graph's lengths input or, where there is none, the full length."""
        tracker = self._tracker
        lengths = None if given is None else self._lengths
        expected = tracker.steps if lengths is None else lengths[order]
        if given is not None and (given != expected).any():
            raise ModelFileError("its sequence_lens are not an input of the graph")
        if tracker.chain.parts and (lengths is None) != (tracker.lengths is None):
            raise ModelFileError("some recurrent nodes take sequence_lens and some do not")
        tracker.lengths = lengths

    def _take_state(
        self, call: NodeCall, role: str, name: str, order: Array, batch_axis: int
    ) -> None:
        """A state must be zero, or a part of a state input that no other node has taken."""
        if name in call.known:
            if call.known[name].any():
                raise ModelFileError(
                    f"its {role} is a constant other than zero, and a cell starts from zero or "
                    "from the state that it is given"
                )
            return
        tags = call.tagged[name].take(np.argsort(order), batch_axis)
        if not np.isin(tags, self._unused_states).all() or not in_order(tags):
            raise ModelFileError(f"its {role} is neither zero nor its own part of an input")
        self._unused_states = np.setdiff1d(self._unused_states, tags)

    def _new_results(self, part: Draft) -> tuple[Array, Array, Array]:
        """The tags of y, (T, N, D, K), and of h and c, (N, D, K).

        h has no tags of its own: it is y at the step where each direction ends.
        """
        tracker = self._tracker
        self.y = tracker.advance()
        y = self.y.tags.reshape(tracker.steps, tracker.batch, -1, part.fields["hidden_size"])
        h = y[tracker.last_steps, np.arange(tracker.batch)]
        if part.fields["direction"] != "forward":
            h[:, -1] = y[0, :, -1]  # the reverse direction ends at the first step
        c = tracker.new_tags(h.shape)
        tracker.final_states = h.reshape(tracker.batch, -1)
        self.final_states.extend(h.swapaxes(0, 1))
        self.final_states.extend(c.swapaxes(0, 1))
        return y, h, c
