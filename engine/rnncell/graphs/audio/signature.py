"""How a stream of samples is laid out. Its frame is one sample, and it gives its own lengths."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rnncell.errors import TensorError
from rnncell.model.audio.descriptor import Audio
from rnncell.model.signature import Array, Cost, Signature, StreamSignature, TensorSpec

# A state's row is the rewritten graph's states, a hop of unused samples, and then these numbers.
UNUSED_COUNT = -4  # how many samples wait for their hop to be complete
DROPPED_COUNT = -3  # how much of the latency has been dropped from the output
HAS_ENDED = -2
OUT_LENGTH = -1  # of the latest step
COUNTERS = 4

_MOST_SAMPLES = 2**23  # of a step, so that a float32 counter holds its output's length


@dataclass(frozen=True)
class AudioStreamSignature(StreamSignature):
    hops: StreamSignature  # of the rewritten graph
    audio: Audio = field(kw_only=True)

    def state_views(self, rows: Array) -> dict[str, Array]:
        return self.hops.state_views(rows) | {
            "audio/unused": rows[:, self.hops.state_size : -COUNTERS],
            "audio/position": rows[:, UNUSED_COUNT:OUT_LENGTH],
        }

    def out_lengths(self, rows: Array) -> list[int]:
        return list(map(int, rows[:, OUT_LENGTH].tolist()))

    def frames_from_batch_of_one(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        self.frames.check_inputs(inputs)
        return {"x": inputs["x"]}

    def state_from_batch_of_one(self, name: str, tensor: Array) -> Array:
        return tensor

    def to_batch_of_one(self, name: str, tensor: Array) -> Array:
        return tensor

    def cost(self, steps: int, streams: int) -> Cost:
        """`steps` are samples. The cost's own steps are hops."""
        if steps > _MOST_SAMPLES:
            raise TensorError(f"a step takes at most {_MOST_SAMPLES:,} samples, got {steps:,}")
        return cost_of_samples(self, steps, streams)


def cost_of_samples(signature: AudioStreamSignature, samples: int, streams: int) -> Cost:
    audio = signature.audio
    hops = -(-samples // audio.hop)
    # Memory is a bound, so it counts what unused samples and an end may add.
    most = signature.hops.cost(hops + 2 + audio.latency // audio.hop, streams)
    work = signature.hops.cost(hops, streams).work
    return Cost(hops, streams, work, 2 * most.nbytes, most.values)


def audio_stream_signature(hops: StreamSignature, audio: Audio) -> AudioStreamSignature:
    out = TensorSpec("float32", ()) if audio.gives_samples else hops.output
    x = TensorSpec("float32", (1,), sample_rate=audio.rate)
    return AudioStreamSignature(
        frames=Signature({"x": x}, {"out": out}, states={}, answers=["out"]),
        state_size=hops.state_size + audio.hop + COUNTERS,
        output_ends_state=False,
        state_fields={},
        hops=hops,
        audio=audio,
    )
