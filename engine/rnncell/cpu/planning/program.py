"""Lays a network's ops out as the words that the runner links and walks."""

from dataclasses import fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.planning.loop_builder import PassContext
from rnncell.cpu.planning.memory import Address, Arena, Code, Region
from rnncell.cpu.planning.network import Network
from rnncell.cpu.planning.scheduling.schedule import Schedule
from rnncell.cpu.runtime import runner
from rnncell.cpu.runtime.alignment import Bytes, round_up
from rnncell.cpu.runtime.call_state import Level, Shard
from rnncell.cpu.runtime.runner import SCRATCH_BASE, ProgramHeader, Relocation
from rnncell.cpu.targets import CACHE_LINE
from rnncell.model.number_types import Floats

_IMAGE_REGION = "program"


class _ImageWriter:
    """Turns a struct, and all that it leads to, into words."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self._structs: dict[Struct, Address] = {}

    def word_for(self, value: int | Struct | list[Any]) -> int:
        """A number itself, or the address at which a struct or a list has been written."""
        if isinstance(value, int):
            return value
        if isinstance(value, list):
            self.words.append(len(value))  # for `count_of`
            address = self._next_address()
            self._write(_flattened(value))
            return address
        if value not in self._structs:
            self._structs[value] = self._next_address()
            self._write(list(vars(value).values()))
        return self._structs[value]

    def _next_address(self) -> Address:
        return Address(8 * len(self.words), SCRATCH_BASE, _IMAGE_REGION)

    def _write(self, members: list[Any]) -> None:
        first = len(self.words)
        self.words += [0] * len(members)  # what they lead to comes after them
        for index, member in enumerate(members, first):
            self.words[index] = self.word_for(member)

    def break_cycles(self) -> None:
        """Empty the structs' lists. Otherwise the structs would stay until a garbage collection."""
        for struct in self._structs:
            for member in vars(struct).values():
                if isinstance(member, list):
                    member.clear()


def _flattened(members: list[Any]) -> list[Any]:
    """The tuples of a list lie in it, one after another."""
    flat: list[Any] = []
    for member in members:
        flat += member if isinstance(member, tuple) else [member]
    return flat


class _Placement(NamedTuple):
    """Where a region lies in its base."""

    offset: int
    shard_bytes: int  # from one shard's to the next's; 0 if they share it


class Program:
    """One pass of a network at one schedule. It holds no weights and no memory of a call's.

    A backward program takes the workspace of the forward one that it follows. The `fallback` runs
    in this one's place when no worker is to be had.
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
        fallback: Program | None = None,
    ) -> None:
        self.network = network
        self.schedule = schedule
        self.workspace = workspace
        self._fallback = fallback
        self._scratch = Arena(SCRATCH_BASE)

        call: Any = Address(0, SCRATCH_BASE)  # the runner fills it
        shard = Shard(call=call, levels=[], keys=[])
        context = PassContext(
            schedule=schedule,
            shard=shard,
            scratch=self._scratch,
            workspace=workspace,
            zeros=network.zeros,
            one=network.one,
            bases=network.bases,
            observe=observe,
            wants_data=data,
            wants_weights=weights,
            gradients=[],
        )
        shard.levels = self._backward(context) if context.backward else self._forward(context)
        self._gradients = context.gradients

        writer = _ImageWriter()
        writer.word_for(shard)
        writer.break_cycles()
        self._words = writer.words
        self._scratch.reserve(_IMAGE_REGION, 8 * len(self._words))

        self._call_bytes = round_up(runner.CALL_BYTES + 8 * schedule.batch, CACHE_LINE)
        self.scratch_bytes = self._call_bytes + schedule.shards * self._scratch.nbytes
        if fallback:
            self.scratch_bytes = max(self.scratch_bytes, fallback.scratch_bytes)

    def _forward(self, context: PassContext) -> list[Level]:
        """Directions that do not run side by side become a level each."""
        levels = []
        for plans in self.network.levels:
            loops = [plan.forward(context) for plan in plans]
            if self.schedule.side_by_side and not plans[-1].adds:
                levels.append(loops[0].level(*loops[1:]))
            else:
                levels += [loop.level() for loop in loops]
        return levels

    def _backward(self, context: PassContext) -> list[Level]:
        """Both directions add to their input's gradient, so they never run side by side."""
        levels = []
        for index, plans in reversed(list(enumerate(self.network.levels))):
            below = [plan for lower in self.network.levels[:index] for plan in lower]
            pass_on = context.wants_data or any(plan.has_weights for plan in below)
            levels += [plan.backward(context, pass_on).level() for plan in plans]
        return levels

    @property
    def workspace_bytes(self) -> int:
        return self.schedule.shards * self.workspace.nbytes if self.workspace else 0

    def scratch_regions(self) -> list[Region]:
        call = Region("call", 0, self._call_bytes)
        return [call, *self._in_each_shard(self._scratch, self._call_bytes)]

    def workspace_regions(self) -> list[Region]:
        return self._in_each_shard(self.workspace, 0) if self.workspace else []

    def _in_each_shard(self, arena: Arena, offset: int) -> list[Region]:
        if self.schedule.shards == 1:
            return arena.regions(offset)
        return [
            region._replace(name=f"shard{shard}.{region.name}")
            for shard in range(self.schedule.shards)
            for region in arena.regions(offset + shard * arena.nbytes)
        ]

    @cached_property
    def kernels(self) -> frozenset[Kernel]:
        used = frozenset(word.kernel for word in self._words if isinstance(word, Code))
        return used | {runner.are_ready, runner.execute, runner.run_shard}

    @cached_property
    def _placements(self) -> dict[tuple[int, str | None], _Placement]:
        """By base and region."""
        placements: dict[tuple[int, str | None], _Placement] = {}

        def place(arena: Arena, offset: int, shard_bytes: int) -> None:
            for region in arena.regions(offset):
                placements[arena.base, region.name] = _Placement(region.offset, shard_bytes)

        place(self._scratch, self._call_bytes, self._scratch.nbytes)
        place(self.network.weights, 0, 0)
        place(self.network.transposed, 0, 0)
        if self.workspace:
            place(self.workspace, 0, self.workspace.nbytes)
        return placements

    def _placement(self, address: Address) -> _Placement:
        if address.region is None:
            return _Placement(0, 0)
        return self._placements[address.base, address.region]

    @cached_property
    def image(self) -> NDArray[np.int64]:
        """What the runner takes as the program. Asking for it compiles the kernels."""
        words = []
        relocations = []
        for index, word in enumerate(self._words):
            if isinstance(word, Code):
                words.append(word.kernel.address)
            elif isinstance(word, Address):
                placement = self._placement(word)
                words.append(placement.offset + int(word))
                relocations.append(Relocation(index, word.base, placement.shard_bytes))
            else:
                words.append(word)

        relocation_words = _flattened(relocations)
        image_at = 8 * len(fields(ProgramHeader))
        relocations_at = image_at + 8 * len(words)
        fallback_at = relocations_at + 8 * len(relocation_words)
        header = ProgramHeader(
            image=image_at,
            image_words=len(words),
            relocations=relocations_at,
            relocation_count=len(relocations),
            copy=self._placements[SCRATCH_BASE, _IMAGE_REGION].offset,
            shard_bytes=self._scratch.nbytes,
            shards=self.schedule.shards,
            batch_tiles=self.schedule.batch_tiles,
            threads=self.schedule.threads,
            fallback=fallback_at if self._fallback else 0,
            run_shard=runner.run_shard.address,
        )
        fallback = self._fallback.image.tolist() if self._fallback else []
        return np.array([*vars(header).values(), *words, *relocation_words, *fallback], np.int64)

    def gradient_parts(self, scratch: Bytes, batch: int) -> dict[str, list[Floats]]:
        """For each weight, the views of scratch that add up to its gradient."""
        parts: dict[str, list[Floats]] = {}
        for gradient in self._gradients:
            placement = self._placement(gradient.address)
            views = parts.setdefault(gradient.name, [])
            for shard in range(min(self.schedule.shards, batch)):
                at = placement.offset + shard * placement.shard_bytes
                views.append(np.ndarray(gradient.shape, np.float32, scratch, at, gradient.strides))
        return parts
