"""Masks for recurrent nodes.

Keras skips a masked step wherever it stands, and ONNX only those past a row's length. So each row's
real steps are packed to its front, in their order, and the results are then put back.
"""

from onnx import TensorProto

from rnncell.importers.keras.conversion.builder import BOOL, INT, KerasTensor


class RealSteps:
    """`mask` is (batch, steps). The tensors here have a last axis of 1, for the features."""

    def __init__(self, mask: KerasTensor) -> None:
        self.is_real = mask.transpose(1, 0).unsqueeze(-1)
        self._flags = self.is_real.cast(INT)
        self._counts = self._flags.reduce("Sum", [0], keepdims=False)
        self.lengths = self._counts.squeeze(1).cast(TensorProto.INT32)
        self.has_any = self._counts.cast(BOOL)
        # TopK keeps equal values in their order.
        packed_flags, order = mask.builder.node_with_outputs(
            2, "TopK", self._flags, mask.sizes(1), axis=0
        )
        self.is_packed_step = packed_flags.shaped(self.is_real.shape).cast(BOOL)
        self._order = order.shaped(self.is_real.shape)

    def packed(self, x: KerasTensor) -> KerasTensor:
        return _steps_at(x, self._order)

    def unpacked(self, y: KerasTensor, is_reverse: bool, zero_when_masked: bool) -> KerasTensor:
        """A masked step gives zero, or else repeats the output that the layer gave last."""
        real_so_far = self._flags.apply("CumSum", 0)
        if is_reverse:
            places = real_so_far - self._flags  # of the real step that is this one or the next
            has_output = places.apply("Less", self._counts)
        else:
            places = (real_so_far - 1).apply("Max", 0)
            has_output = real_so_far.cast(BOOL)
        is_kept = self.is_real if zero_when_masked else has_output
        return is_kept.where(_steps_at(y, places), 0.0)

    def last_output(self, h: KerasTensor, is_reverse: bool, zero_when_masked: bool) -> KerasTensor:
        """What `unpacked` has at the step where the layer ends, given its final state."""
        if zero_when_masked:
            return self.is_real.apply("Gather", 0 if is_reverse else -1).where(h, 0.0)
        return self.has_any.where(h, 0.0)


def _steps_at(x: KerasTensor, places: KerasTensor) -> KerasTensor:
    indices = places.apply("Expand", x.sizes()).shaped(x.shape)
    return x.apply("GatherElements", indices, axis=0)
