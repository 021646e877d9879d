"""Lays a network's ops out as the words that the runner links and walks."""

from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.planning.loop_builder import ChainBuilder, Context
from rnncell.cpu.planning.memory import Address, Arena, Bytes, Code, Region, round_up
from rnncell.cpu.planning.network import Network
from rnncell.cpu.planning.scheduling.schedule import Schedule
from rnncell.cpu.runtime import runner
from rnncell.cpu.runtime.call_state import Lane
from rnncell.cpu.targets import CACHE_LINE
from rnncell.model.number_types import Floats

_SCRATCH = runner.SCRATCH_SLOT


def _place(value: Any, words: list[int], placed: dict[Struct, Address]) -> int:
    """Append the words of a struct or a list, and of all that it leads to. A list ends with 0.

    The lists are emptied, since their cycles would keep every struct until a collection.
    """
    if isinstance(value, int):
        return value
    if isinstance(value, Struct) and value in placed:
        return placed[value]
    first = len(words)
    address = Address(8 * first, _SCRATCH, "program")
    if isinstance(value, list):
        members, value[:] = [*value, 0], []
    else:
        members, placed[value] = list(vars(value).values()), address
    words.extend([0] * len(members))
    for index, member in enumerate(members, first):
        words[index] = _place(member, words, placed)
    return address


class Program:
    """One pass of a network at one schedule. It holds no weights and no memory of a call's.

    A backward program takes the workspace of the forward one that it follows.
    """

    def __init__(
        self,
        network: Network,
        schedule: Schedule,
        *,
        workspace: Arena | None = None,
        observe: bool = False,
        data: bool = False,
        weights: bool = False,
        alone: "Program | None" = None,
    ) -> None:
        self.schedule, self.workspace = schedule, workspace
        self.network, self._alone = network, alone
        self._scratch = Arena(_SCRATCH)
        stages: list[Any] = []
        call: Any = Address(0, _SCRATCH)
        context = Context(
            schedule=schedule,
            lane=Lane(call=call, stages=stages, keys=[]),
            scratch=self._scratch,
            workspace=workspace,
            zeros=network.zeros,
            one=network.one,
            slots=network.slots,
            observe=observe,
            wants_data=data,
            wants_weights=weights,
            gradients=[],
        )
        for chain, *others in self._chains(context):
            stages += chain.stage(*others)
        self._gradients = context.gradients
        self._words: list[int] = []
        _place(context.lane, self._words, {})
        self._scratch.reserve("program", 8 * len(self._words))
        self._call_bytes = round_up(runner.CALL_BYTES + 8 * schedule.batch, CACHE_LINE)
        self.scratch_bytes = self._call_bytes + schedule.lanes * self._scratch.nbytes
        if alone:
            self.scratch_bytes = max(self.scratch_bytes, alone.scratch_bytes)

    def _chains(self, context: Context) -> list[list[ChainBuilder]]:
        """Groups of chains that may run side by side, in order."""
        stages, groups = self.network.stages, []
        if not context.backward:
            for stage in stages:
                chains = [segment.forward(context) for segment in stage]
                together = self.schedule.side_by_side and not stage[-1].adds
                groups += [chains] if together else [[chain] for chain in chains]
            return groups
        for index, stage in reversed(list(enumerate(stages))):
            weights_below = any(
                segment.has_weights for below in stages[:index] for segment in below
            )
            groups += [[s.backward(context, context.wants_data or weights_below)] for s in stage]
        return groups

    @property
    def workspace_bytes(self) -> int:
        return self.schedule.lanes * self.workspace.nbytes if self.workspace else 0

    def scratch_regions(self) -> list[Region]:
        call = Region("call", 0, self._call_bytes)
        return [call, *self._in_each_lane(self._scratch, self._call_bytes)]

    def workspace_regions(self) -> list[Region]:
        return self._in_each_lane(self.workspace, 0) if self.workspace else []

    def _in_each_lane(self, arena: Arena, offset: int) -> list[Region]:
        lanes = self.schedule.lanes
        return [
            region._replace(name=f"lane{lane}.{region.name}") if lanes > 1 else region
            for lane in range(lanes)
            for region in arena.regions(offset + lane * arena.nbytes)
        ]

    @cached_property
    def kernels(self) -> frozenset[Kernel]:
        used = frozenset(word.kernel for word in self._words if isinstance(word, Code))
        return used | {runner.execute, runner.run_lane}

    @cached_property
    def _places(self) -> dict[tuple[int, str | None], tuple[int, int]]:
        """Each region's offset in its slot, and the distance to the next lane's."""
        network = self.network
        arenas = [(self._scratch, self._call_bytes, self._scratch.nbytes)]
        arenas += [(store.arena, 0, 0) for store in (network.store, network.transposed)]
        if self.workspace:
            arenas.append((self.workspace, 0, self.workspace.nbytes))
        return {
            (arena.slot, region.name): (region.offset, pitch)
            for arena, offset, pitch in arenas
            for region in arena.regions(offset)
        }

    @cached_property
    def image(self) -> NDArray[np.int64]:
        """What the runner takes as the program. Asking for it compiles the kernels."""
        words, links = [], []
        for index, word in enumerate(self._words):
            if isinstance(word, Code):
                word = word.kernel.address
            elif isinstance(word, Address):
                offset, pitch = self._places[word.slot, word.region] if word.region else (0, 0)
                links += [index, word.slot, pitch]
                word = offset + int(word)
            words.append(word)
        head = len(fields(runner.Program))
        header = runner.Program(
            image=8 * head,
            image_words=len(words),
            links=8 * (head + len(words)),
            link_count=len(links) // 3,
            copy=self._places[_SCRATCH, "program"][0],
            lane_bytes=self._scratch.nbytes,
            lanes=self.schedule.lanes,
            turns=self.schedule.turns,
            threads=self.schedule.threads,
            alone=8 * (head + len(words) + len(links)) if self._alone else 0,
            run_lane=runner.run_lane.address,
        )
        alone = self._alone.image.tolist() if self._alone else []
        return np.array([*vars(header).values(), *words, *links, *alone], np.int64)

    def gradient_parts(self, scratch: Bytes, batch: int) -> dict[str, list[Floats]]:
        """For each weight, the views of scratch that add up to its gradient."""
        parts: dict[str, list[Floats]] = {}
        for gradient in self._gradients:
            offset, pitch = self._places[_SCRATCH, gradient.address.region]
            parts.setdefault(gradient.name, []).extend(
                np.ndarray(
                    gradient.shape, np.float32, scratch, offset + lane * pitch, gradient.strides
                )
                for lane in range(min(self.schedule.lanes, batch))
            )
        return parts
