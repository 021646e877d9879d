"""The descriptors of published models, by name, and which of them fits a file."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from rnncell.graphs.description import GraphDescription, fits
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.model.audio.descriptor import Audio, Junction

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


def suggested_descriptor(*files: GraphDescription) -> str | None:
    """The name of the shipped descriptor for a file, or for several files joined in this order.

    It goes by their inputs' names and shapes. A graph that takes audio already gets none.
    """
    for name, expected in _FILES.items():
        if len(files) == len(expected) and all(map(_has_inputs, files, expected)):
            return name
    return None


def descriptor_that_joins(file: GraphDescription) -> str | None:
    """The name of the shipped descriptor for several files, of which this is one."""
    for name, expected in _FILES.items():
        if len(expected) > 1 and any(_has_inputs(file, inputs) for inputs in expected):
            return name
    return None


def _has_inputs(file: GraphDescription, expected: _Inputs) -> bool:
    return all(
        name in file.inputs and fits(file.inputs[name].shape, shape)
        for name, shape in expected.items()
    )
