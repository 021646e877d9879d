"""A model with a choice of options: what that costs, and the two places where it can start."""

from collections.abc import Mapping
from functools import cached_property
from types import ModuleType
from typing import NamedTuple

import numpy as np

from rnncell.errors import TensorError
from rnncell.generation.formats import LENGTHS, ONE_STREAM, AxisOrder, PromptFormat, prompt_format
from rnncell.generation.options import GenerationOptions
from rnncell.generation.wiring import wire
from rnncell.model.number_types import as_float32, as_indices
from rnncell.model.signature import Array, Cost, Model, Signature, width_of

# In multiply-adds that take as long.
_WORK_OF_STEP = 2**14
_WORK_OF_PYTHON = 2**21  # for each row's step, where the model has no kernel to call
_WORK_OF_SCORE = 64
_WORK_OF_SAMPLED_SCORE = 1024
_LEAST_ROWS = 3  # fewer take as long, since their time goes into reading weights


class Generated(NamedTuple):
    out: Array  # values or ids, and zeros after a row has stopped
    lengths: Array  # of each row, with the id that stopped it


class Generator:
    """Refuses a model that cannot generate, and options that do not fit it."""

    def __init__(self, model: Model, options: GenerationOptions) -> None:
        self._model = model
        self._options = options
        self._streams = model.stream_signature
        self._wiring = wire(self._streams, options)

    @staticmethod
    def precompile() -> None:
        """Compile the loop, which serves every model, or load it from the disk cache."""
        _running().loop.generate.compile()

    @staticmethod
    def load_cached() -> bool:
        """Load the loop from the disk cache, never compiling. True if it was there."""
        return bool(_running().loop.generate.load_cached())

    @cached_property
    def _format(self) -> PromptFormat:
        return prompt_format(self._model)

    @property
    def prompt_signature(self) -> Signature:
        """Its inputs are those of `from_prompt`."""
        return self._format.signature

    def prompt_sizes(self, x_shape: tuple[int, ...]) -> tuple[int, int]:
        """The steps and rows of a main input of this shape."""
        return self._format.sizes(x_shape)

    def cost(self, prompt_steps: int, rows: int) -> Cost:
        steps = int(self._options.steps)
        prompt = self._streams.cost(prompt_steps, rows)
        width = width_of(self._wiring.out)
        is_sampled = self._options.feedback == "sample"
        work_of_row = width * (_WORK_OF_SAMPLED_SCORE if is_sampled else _WORK_OF_SCORE)
        work_of_row += _WORK_OF_SCORE * (width_of(self._wiring.x) + len(self._wiring.stop))
        if not self._model.has_bound_step:
            work_of_row += _WORK_OF_PYTHON
        work_of_model = self._streams.cost(1, max(rows, _LEAST_ROWS)).work
        work = steps * (_WORK_OF_STEP + work_of_model + rows * work_of_row)

        frames = steps * (rows or 1)
        values = frames * (1 if self._wiring.gives_ids else width) + rows
        # The result and `known` are each held in two orders, and an id takes 8 bytes.
        nbytes = 16 * values + 8 * frames * len(self._wiring.known_columns) + 16 * width
        nbytes += 2 * prompt.nbytes + self._streams.cost(1, rows).nbytes
        nbytes += 12 * rows * self._streams.state_size
        return Cost(prompt_steps + steps, rows, prompt.work + work, nbytes, values)

    def from_prompt(self, inputs: Mapping[str, object]) -> Generated:
        """`inputs` are as `run` takes them, and may have the rows' `lengths`."""
        signature = self.prompt_signature
        signature.check_inputs(inputs)
        x = self._format.frames(self._converted(inputs[signature.main_input]))
        steps, rows = x.shape[:2]
        states = np.zeros((rows, self._streams.state_size), np.float32)
        lengths = np.full(rows, steps)
        for name, value in inputs.items():
            if name in signature.states:
                state = self._format.state_rows(name, as_float32(name, value), rows)
                self._streams.state_views(states)[name][...] = state
            elif name != signature.main_input:
                lengths = as_indices(LENGTHS, value)
        if not steps:
            raise TensorError("the prompt needs at least one step")
        if lengths.shape != (rows,) or ((lengths < 1) | (lengths > steps)).any():
            raise TensorError(f"lengths must be {rows} integers from 1 to {steps}")

        known = self._known(self._format.order, rows)
        out = self._step(x, states, lengths.tolist())
        out, lengths = self._run(states, out[lengths - 1, np.arange(rows)], known)
        return Generated(self._format.result(out), lengths)

    def from_stream(self, state: Array, latest: Array | None, x: object = None) -> Generated:
        """From a stream's state, which does not change, and its latest frame of `step`'s result.

        `x` is a further prompt. It, `known` and the result have no axis of rows.
        """
        states = np.array(state, np.float32).reshape(1, -1)
        known = self._known(ONE_STREAM, 1)
        chunk = None if x is None else self._converted(x)
        if chunk is not None and chunk.shape[:1] != (0,):
            frame = self._wiring.x.shape
            if chunk.shape[1:] != frame or not chunk.ndim:
                expected = f"(T, {frame[0]})" if frame else "(T) ids"
                raise TensorError(f"x must be {expected}, got shape {chunk.shape}")
            latest = self._step(chunk[:, None], states, None)[-1]
        if latest is None:
            raise TensorError("this stream has no output to go on from: step it first, or give x")
        out, lengths = self._run(states, latest, known)
        return Generated(ONE_STREAM.from_time_major(out), lengths)

    def _converted(self, x: object) -> Array:
        return as_float32("x", x) if self._wiring.x.shape else as_indices("x", x)

    def _step(self, x: Array, states: Array, lengths: list[int] | None) -> Array:
        if not len(states):
            shape = map(int, self._streams.output.shape)
            return np.zeros((len(x), 0, *shape), self._streams.output.dtype)
        return self._model.step({self._streams.frames.main_input: x}, states, lengths)

    def _known(self, order: AxisOrder, rows: int) -> Array | None:
        """A row for the last step may be there, though nothing follows that step."""
        if self._options.known is None:
            return None
        known = as_float32("known", self._options.known)
        steps = self._options.steps
        if steps == 1 and not known.size:
            return None
        columns = len(self._wiring.known_columns)
        shape = order.shape(steps - 1, rows, columns)
        if known.shape not in (shape, order.shape(steps, rows, columns)):
            raise TensorError(
                f"known must have shape {shape}, for each step after the first; got {known.shape}"
            )
        return np.ascontiguousarray(order.to_time_major(known))

    def _run(self, states: Array, latest: Array, known: Array | None) -> Generated:
        main = self._streams.named_outputs(latest)[self._streams.frames.main_output]
        run_loop = _running().run_loop
        return Generated(*run_loop(self._model, self._wiring, self._options, states, main, known))


def _running() -> ModuleType:
    """Imported on use, since it brings numba with it."""
    from rnncell.generation import running

    return running
