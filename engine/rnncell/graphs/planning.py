"""Chooses how a graph runs, and sends each call that way."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import onnx

from rnncell import devices
from rnncell.errors import TensorError, listed
from rnncell.graphs import saved
from rnncell.graphs.analysis.costs import WORK_OF_UNSIZED_CALL, GraphCosts
from rnncell.graphs.analysis.flow import DataFlow
from rnncell.graphs.analysis.interface import Interface
from rnncell.graphs.analysis.states import pair_states
from rnncell.graphs.analysis.structure import all_nodes, all_tensors
from rnncell.graphs.arguments import Feeds, InputChecker, Shapes
from rnncell.graphs.cells import Offers, dtype_refusal, narrowed
from rnncell.graphs.description import GraphDescription, fits, fixed_sizes, graph_signature
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.graphs.limits import GraphLimits
from rnncell.graphs.running import comparison
from rnncell.graphs.running.isolated import PROCESS_BYTES
from rnncell.graphs.running.process import compiling, slot_kernels_compiled_beside
from rnncell.graphs.running.runtime import RuntimeRunner
from rnncell.graphs.running.sessions import LARGEST_WITH_TWIN, sessions_within
from rnncell.graphs.tracing import NotTraceable, trace
from rnncell.model.signature import Array, Cost, Model

if TYPE_CHECKING:
    from rnncell.graphs.running.slots import SlotGraph

# Of the model's bytes: the file, its parsed and guarded forms, and ONNX Runtime's plain and packed
# weights.
_COPIES_OF_MODEL = 5
_COPIES_OF_TWIN = 2  # those weights again, in a session for one thread
_SESSION_BYTES = 2**20


class GraphPlan:
    """A narrow `dtype` holds once `apply_dtype` is called, so that checks can run in float32."""

    def __init__(
        self,
        model: onnx.ModelProto,
        onnx_bytes: bytes,
        descriptor: GraphDescriptor,
        threads: int,
        limits: GraphLimits,
        offers: Callable[[], Offers],
    ) -> None:
        self.model = model
        self._onnx_bytes = onnx_bytes
        self.threads = threads
        self.limits = limits
        self.interface = interface = Interface(model, descriptor)
        self.costs = GraphCosts(model, interface, limits.memory)
        self.costs.check_declared_sizes(descriptor.shapes)
        self._settle_output_shapes()

        flow = DataFlow(model.graph)
        self.states, why_no_states = pair_states(interface, flow, descriptor.states)
        signature = graph_signature(
            interface.inputs, interface.outputs, self.states, interface.constants, why_no_states
        )
        state_shapes = partial(self.costs.state_shapes, self.states)
        self.checker = InputChecker(signature, interface.constants, state_shapes)

        self._why_unsized = flow.why_unsized(interface.inputs)
        self._offers: Offers = {}
        self.slots: SlotGraph | None = None
        self.known_shapes: Shapes | None = None
        try:
            self.known_shapes = self._known_shapes(descriptor)
            if descriptor.is_narrow:
                raise NotTraceable(f"only cells have {descriptor.dtype}, and no slot program does")
            self.slots = self._slot_graph(self.known_shapes)
            why = "its shapes are known beforehand, and it agrees with ONNX Runtime"
        except NotTraceable as refusal:
            why = str(refusal)
            if self._why_unsized:
                why += f". It has a process of its own, since {self._why_unsized}"
            elif not descriptor.is_narrow:
                self._offers = offers()
            if not self._runtime.uses_cells:  # this also loads it, which may end in a refusal
                self._offers = {}

        self.description = GraphDescription(
            version=saved.fingerprint(descriptor, onnx_bytes),
            descriptor=descriptor,
            inputs={name: signature.inputs[name] for name in interface.inputs},
            outputs=interface.outputs,
            states=self.states,
            why_no_states=why_no_states,
            runs_on="slot program" if self.slots else "ONNX Runtime",
            why=why,
            cells=tuple(offer.descriptor for offer in self._offers.values()),
            nodes=sum(1 for _ in all_nodes(model.graph)),
            parameters=sum(math.prod(tensor.dims) for tensor in all_tensors(model.graph)),
            nbytes=self._nbytes(),
        )

    def apply_dtype(self, offers: Offers) -> None:
        """Put the large recurrent nodes on cells of the descriptor's type, or refuse that type."""
        dtype = self.description.descriptor.dtype
        self._offers, node_types = narrowed(self.model.graph, offers, dtype)
        if self._why_unsized:
            raise dtype_refusal(dtype, f"it runs whole on ONNX Runtime, since {self._why_unsized}")
        del self._runtime
        if not self._runtime.uses_cells:
            raise dtype_refusal(dtype, "it cannot be cut at those nodes")
        cells = tuple(offer.descriptor for offer in self._offers.values())
        changes = {"cells": cells, "node_types": node_types, "nbytes": self._nbytes()}
        self.description = self.description.model_copy(update=changes)

    def _settle_output_shapes(self) -> None:
        """Files often leave open the sizes of outputs that their inputs' sizes decide."""
        shapes = {name: spec.shape for name, spec in self.interface.inputs.items()}
        fixed = {
            name: sizes
            for name, shape in shapes.items()
            if (sizes := fixed_sizes(shape)) is not None
        }
        if len(fixed) == len(shapes):
            outputs = self.interface.outputs
            for name, shape in self.costs.output_shapes(fixed).items():
                outputs[name] = replace(outputs[name], shape=shape)

    def _known_shapes(self, descriptor: GraphDescriptor) -> Shapes:
        """Of every input but the constants, from the file and the descriptor."""
        interface = self.interface
        names = [name for name in interface.inputs if name not in interface.constants]
        shapes = {
            name: fixed_sizes(interface.inputs[name].shape) for name in names
        } | descriptor.shapes
        known = {name: shape for name, shape in shapes.items() if shape is not None}
        unknown = [name for name in names if name not in known]
        if set(unknown) <= self.states.keys():
            try:
                known = self.checker.with_states(known)
                return {name: known[name] for name in names}
            except TensorError:
                pass
        cause = f"sizes are open in {listed(unknown)}"
        if descriptor.is_narrow:
            raise NotTraceable(cause)
        raise NotTraceable(
            f"{cause}. If most calls have the same ones, a descriptor's `shapes` may make it a "
            "slot program"
        )

    def _slot_graph(self, shapes: Shapes) -> SlotGraph:
        from rnncell.graphs.running.slots import SlotGraph  # here, since it imports numba

        constants = self.interface.constants
        too_large = self.costs.why_too_large_for_slots(shapes)
        if too_large:
            raise NotTraceable(too_large)
        traced = trace(self.model, shapes, constants)
        slots = SlotGraph(traced, constants, self.states, self.threads)

        with sessions_within(self.limits.memory, threads=1) as new_session:
            reference = new_session(self._onnx_bytes, optimize=False)
        cause = comparison.disagreement(
            slots.run,
            reference.run,
            traced.inputs,
            constants,
            list(traced.outputs),
            comparison.tolerance_for(self.model.graph),
        )
        if cause:
            raise NotTraceable(cause)
        slots.fallback = self._run_on_runtime
        return slots

    @cached_property
    def _runtime(self) -> RuntimeRunner:
        """Beside a slot program, it is made for the first call that needs it."""
        cells = self._built_cells()
        inputs = list(self.interface.inputs)
        return RuntimeRunner(
            self.model,
            self._onnx_bytes,
            inputs,
            cells,
            self.threads,
            self.limits,
            self.costs.bytes_of,
            always_cut=any(offer.descriptor.dtype != "float32" for offer in self._offers.values()),
        )

    def _built_cells(self) -> dict[str, Model]:
        descriptors = {offer.descriptor for offer in self._offers.values()}
        # A graph whose cells all run forward is likely to stream, as a slot program.
        is_one_way = all(descriptor.direction == "forward" for descriptor in descriptors)
        needs_both = is_one_way and not all(map(devices.load_cached, descriptors))
        with compiling(), slot_kernels_compiled_beside() if needs_both else nullcontext():
            return {name: build(descriptor) for name, (descriptor, build) in self._offers.items()}

    def _nbytes(self) -> int:
        copies = _COPIES_OF_MODEL * (2 if self._offers else 1)
        nbytes = copies * len(self._onnx_bytes) + _SESSION_BYTES
        nbytes += _COPIES_OF_TWIN * min(len(self._onnx_bytes), LARGEST_WITH_TWIN)
        if self.slots:
            return nbytes + self.slots.nbytes
        return nbytes + (PROCESS_BYTES + nbytes if self._why_unsized else 0)

    def _run_on_runtime(self, feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
        if self._why_unsized:
            return self._runtime.run_isolated(feeds, outputs)
        return self._runtime.run(feeds, outputs)

    def share_program(self, frame: GraphPlan) -> bool:
        """Let a stream's slot program take the calls of one frame, if it has the file's tensors."""

        def tensors(plan: GraphPlan) -> list[tuple[str, str]]:
            specs = [*plan.interface.inputs.items(), *plan.interface.outputs.items()]
            return [(name, spec.dtype) for name, spec in specs]

        if self.slots or not frame.slots or self._why_unsized or tensors(frame) != tensors(self):
            return False
        declared = self.interface.inputs
        if not all(fits(declared[name].shape, shape) for name, shape in frame.slots.shapes.items()):
            return False
        self.slots = frame.slots
        return True

    @property
    def repeater(self) -> RuntimeRunner | None:
        """Its runtime, if shapes alone send a call there. `run_again` may then skip the checks."""
        if self.description.runs_on == "slot program" or self._why_unsized:
            return None
        if self.slots and (self.slots.has_checks or self.interface.constants):
            return None
        return self._runtime

    def run(self, feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
        if self.slots and self.slots.takes(feeds, axes_before=0):
            return self.slots.run(feeds, outputs)
        return self._run_on_runtime(feeds, outputs)

    def run_many(self, runs: int, feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
        """On ONNX Runtime each run is a call, since its batching could let one affect another."""
        if self.slots and self.slots.takes(feeds, axes_before=1):
            return self.slots.run_many(runs, feeds, outputs)
        if not runs:
            raise TensorError("the first axis of the inputs, which counts the runs, is empty")
        results = [
            self.run({name: array[run, ...] for name, array in feeds.items()}, outputs)
            for run in range(runs)
        ]
        stacked = []
        for name, arrays in zip(outputs, zip(*results, strict=True), strict=True):
            if len({array.shape for array in arrays}) > 1:
                raise TensorError(f"the runs give {name!r:.260} in different shapes: use `run`")
            stacked.append(np.stack(arrays))
        return stacked

    def cost(self, shapes: Shapes) -> Cost:
        complete = self.checker.with_states(shapes)
        if self.slots and complete.items() >= self.slots.shapes.items():
            # A call that gives a constant, or that fails a check, may yet go to ONNX Runtime.
            may_fall_back = len(complete) > len(self.slots.shapes) or self.slots.has_checks
            if not (may_fall_back and self._why_unsized):
                return self.slots.cost()
        cost = self.costs.cost(complete)
        if self._why_unsized:
            return cost._replace(work=max(cost.work, WORK_OF_UNSIZED_CALL))
        return cost
