"""Chooses how a graph runs, and holds all that its calls need."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from rnncell.errors import TensorError
from rnncell.graphs import saved
from rnncell.graphs.analysis.costs import GraphCosts
from rnncell.graphs.analysis.flow import DataFlow
from rnncell.graphs.analysis.interface import Interface
from rnncell.graphs.analysis.states import found_pairing, stated_pairing
from rnncell.graphs.analysis.structure import all_nodes, all_tensors
from rnncell.graphs.arguments import Feeds, InputChecker, Shapes
from rnncell.graphs.description import GraphDescription, graph_signature
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.graphs.limits import GraphLimits
from rnncell.graphs.running.isolated import PROCESS_BYTES
from rnncell.graphs.running.process import compiling
from rnncell.graphs.running.runtime import RuntimeRunner
from rnncell.model.descriptor import Descriptor
from rnncell.model.signature import Array, Cost, Model


class CellOffer(NamedTuple):
    """A cell that can run one of the graph's recurrent nodes."""

    descriptor: Descriptor
    build: Callable[[], Model]


class GraphPlan:
    """`offers` gives cells by the first result that their nodes name."""

    def __init__(
        self,
        model: onnx.ModelProto,
        onnx_bytes: bytes,
        descriptor: GraphDescriptor,
        threads: int,
        limits: GraphLimits,
        offers: Callable[[], Mapping[str, CellOffer]],
    ) -> None:
        interface = Interface(model, descriptor)
        flow = DataFlow(model.graph)
        if descriptor.states is None:
            pairing = found_pairing(interface, flow)
        else:
            pairing = stated_pairing(interface, descriptor.states)
        self._costs = GraphCosts(model, interface, limits.memory)
        signature = graph_signature(
            interface.inputs,
            interface.outputs,
            pairing.states,
            interface.constants,
            pairing.why_none,
        )
        state_shapes = partial(self._costs.state_shapes, pairing.states)
        self.checker = InputChecker(signature, interface.constants, state_shapes)

        self._costs.check_declared_sizes(descriptor.shapes)
        why = "slot programs are not used"
        why_unsized = flow.why_unsized(interface.inputs)
        chosen = {} if why_unsized else offers()
        with compiling():
            cells = {name: offer.build() for name, offer in chosen.items()}
        runtime = RuntimeRunner(
            model, onnx_bytes, list(interface.inputs), cells, threads, limits, self._costs.bytes_of
        )
        self.run = runtime.run_isolated if why_unsized else runtime.run
        self.description = GraphDescription(
            version=saved.fingerprint(descriptor, onnx_bytes),
            descriptor=descriptor,
            inputs={name: signature.inputs[name] for name in interface.inputs},
            outputs=interface.outputs,
            states=pairing.states,
            why_no_states=pairing.why_none,
            runs_on="ONNX Runtime",
            why=why_unsized or why,
            cells=tuple(offer.descriptor for offer in chosen.values() if runtime.uses_cells),
            nodes=sum(1 for _ in all_nodes(model.graph)),
            parameters=sum(math.prod(tensor.dims) for tensor in all_tensors(model.graph)),
            nbytes=5 * len(onnx_bytes) + PROCESS_BYTES * bool(why_unsized),
        )

    def run_many(self, runs: int, feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
        if not runs:
            raise TensorError("there are no runs")
        results = [
            self.run({name: array[run, ...] for name, array in feeds.items()}, outputs)
            for run in range(runs)
        ]
        return [np.stack(each) for each in zip(*results, strict=True)]

    def cost(self, shapes: Shapes) -> Cost:
        return self._costs.cost(self.checker.with_states(shapes))
