"""The descriptors of published models, by name, and which of them fits a file."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from rnncell.graphs.description import fits
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.model.audio.descriptor import Audio, Junction
from rnncell.model.signature import TensorSpec

_SILERO = Audio(rate=16_000, frame=576, hop=512)
_SPECTRA = Audio(rate=16_000, frame=512, hop=256, input="spectrum", output="spectrum")

SHIPPED_DESCRIPTORS: Mapping[str, GraphDescriptor] = MappingProxyType(
    {
        "silero": GraphDescriptor(constants={"sr": 16_000}, audio=_SILERO),
        "silero-8k": GraphDescriptor(
            constants={"sr": 8_000}, audio=Audio(rate=8_000, frame=288, hop=256)
        ),
        "silero-sequence": GraphDescriptor(audio=_SILERO),
        "silero-v4": GraphDescriptor(constants={"sr": 16_000}, audio=_SILERO.replace(frame=512)),
        "gtcrn": GraphDescriptor(audio=_SPECTRA.replace(window="sqrt_hann")),
        "dtln": GraphDescriptor(
            audio=Audio(
                rate=16_000,
                frame=512,
                hop=128,
                input="magnitude",
                between=(Junction(output="mask", input="samples"),),
                output="samples",
            )
        ),
        "fastenhancer": GraphDescriptor(
            audio=Audio(rate=16_000, frame=512, hop=256, output="samples")
        ),
        "fastenhancer-spec": GraphDescriptor(audio=_SPECTRA.replace(window="hann")),
    }
)

# Inputs by which a published file is known, with "?" for the sizes that differ between its exports.
_Inputs = Mapping[str, tuple[int | str, ...]]

# A model's files, in order. silero-8k fits the same file as silero, which is the better one.
_FILES: Mapping[str, Sequence[_Inputs]] = {
    "silero": [{"input": ("?", "?"), "state": (2, "?", 128), "sr": ()}],
    "silero-sequence": [{"input": ("?", 576), "h": (1, 1, 128), "c": (1, 1, 128)}],
    "silero-v4": [{"input": ("?", "?"), "h": (2, "?", 64), "c": (2, "?", 64), "sr": ()}],
    "gtcrn": [{"mix": (1, 257, 1, 2), "conv_cache": (2, 1, 16, 16, 33)}],
    "dtln": [
        {"input_2": (1, 1, 257), "input_3": (1, 2, 128, 2)},
        {"input_4": (1, 1, 512), "input_5": (1, 2, 128, 2)},
    ],
    "fastenhancer": [{"wav_in": (1, 512), "cache_in_0": (1, 256)}],
    "fastenhancer-spec": [{"spec_in": (1, 257, 1, 2), "cache_in_0": ("...",)}],
}


def fitting_descriptor(*files: Mapping[str, TensorSpec]) -> str | None:
    """The name for a file with these inputs, or for several that are joined in this order."""
    for name, expected in _FILES.items():
        if len(files) == len(expected) and all(map(_has_inputs, files, expected, strict=True)):
            return name
    return None


def advice_on(*files: Mapping[str, TensorSpec]) -> str | None:
    """A sentence on the shipped descriptor that fits such files, or needs more of them."""
    fitting = fitting_descriptor(*files)
    if fitting:
        return f"With the shipped descriptor {fitting!r}, it takes audio: --descriptor {fitting}"
    for name, expected in _FILES.items():
        for place, inputs in enumerate(expected, 1):
            if files and _has_inputs(files[0], inputs) and len(expected) > 1:
                return (
                    f"The file is part {place} of the {len(expected)} that the shipped descriptor "
                    f"{name!r} makes an audio model of: give them in order, and --join "
                    f"--descriptor {name}"
                )
    return None


def _has_inputs(inputs: Mapping[str, TensorSpec], expected: _Inputs) -> bool:
    return all(
        name in inputs and fits(inputs[name].shape, shape) for name, shape in expected.items()
    )
