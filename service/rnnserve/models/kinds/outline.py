"""What the service asks of every kind of model."""

from abc import ABC, abstractmethod
from typing import Any

import rnncell
from rnnserve.support.settings import Settings
from rnnserve.wire.replies import SpecInfo


class Outline(ABC):
    """A model as far as it is known without its weights."""

    type: str
    stored: str  # the JSON that a store keeps, and from which `from_stored` makes this again
    weight_bytes: int  # in float32
    held_bytes: int  # about what a worker needs to keep it loaded

    has_fixed_names: bool  # its tensors' names are ours, so they can be fields of a message
    has_slow_costs: bool  # its `cost` takes milliseconds at shapes that it has not seen

    @property
    @abstractmethod
    def signature(self) -> rnncell.Signature: ...

    @property
    def weightless(self) -> rnncell.Model | None:
        """A model that answers queries and cannot run, for a kind that has one."""
        return None

    def described(self) -> dict[str, Any]:
        """The members of `replies.CellInfo`, but for the name and the versions."""
        signature = self.signature
        return {
            "type": self.type,
            "signature": {
                "inputs": {key: _spec_info(spec) for key, spec in signature.inputs.items()},
                "outputs": {key: _spec_info(spec) for key, spec in signature.outputs.items()},
                "states": dict(signature.states),
            },
            **self.details(),
        }

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """The members of `replies.CellInfo` that depend on the kind."""

    @abstractmethod
    def check_device(self, device: str) -> None:
        """Refuse a model that the device does not run."""

    @abstractmethod
    def is_compiled(self, backward: bool, device: str) -> bool:
        """Whether this process has the model's kernels."""

    @abstractmethod
    def load_cached(self, backward: bool, device: str) -> bool:
        """Load the kernels from the disk cache. True if it has them all."""

    @abstractmethod
    def precompile(self, backward: bool, device: str) -> None: ...

    @abstractmethod
    def check_contents(self, contents: Any) -> None:
        """Refuse, without any kernel, what `build` would refuse."""

    @abstractmethod
    def build(
        self, contents: Any, earlier: rnncell.Model | None, settings: Settings
    ) -> tuple[rnncell.Model, int]:
        """The model, and the bytes that it holds. It may share parts with an `earlier` version."""

    def kept_after(self, cost: rnncell.Cost) -> int:
        """The bytes that the model may go on holding after such a call."""
        return 0


def _spec_info(spec: rnncell.TensorSpec) -> SpecInfo:
    info: SpecInfo = {"dtype": spec.dtype, "shape": list(spec.shape)}
    if spec.is_optional:
        info["optional"] = True
    return info
