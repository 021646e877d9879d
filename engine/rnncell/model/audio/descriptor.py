"""How a model's frames relate to audio."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rnncell.model.fields import Frozen, Width

InputForm = Literal["samples", "magnitude", "spectrum"]
AudioForm = Literal["samples", "mask", "spectrum"]  # the outputs that become audio


class Junction(Frozen):
    """Where two joined models meet."""

    output: AudioForm = Field(description="What the earlier model gives.")
    input: InputForm = Field(description="What the later model takes.")


class Audio(Frozen):
    """Frame k holds the samples from (k + 1) * hop - frame up to (k + 1) * hop."""

    rate: Annotated[int, Field(strict=True, ge=1, le=768_000)]
    frame: Width
    hop: Width
    window: Literal["none", "hann", "sqrt_hann"] = "none"
    input: InputForm = "samples"
    output: Literal["values"] | AudioForm = "values"
    delay: Annotated[int, Field(strict=True, ge=0, le=2**20)] | None = None
    between: tuple[Junction, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hop > self.frame:
            raise ValueError(f"a hop of {self.hop} is longer than the frame, of {self.frame}")
        if self.delay is not None and not self.gives_samples:
            raise ValueError("delay counts samples of the output, and this output is values")
        return self

    @property
    def gives_samples(self) -> bool:
        return self.output != "values"

    @property
    def bins(self) -> int:
        return self.frame // 2 + 1

    @property
    def latency(self) -> int:
        """By how many samples the frames' output trails their input. A stream drops these."""
        if not self.gives_samples:
            return 0
        return self.frame - self.hop if self.delay is None else self.delay
