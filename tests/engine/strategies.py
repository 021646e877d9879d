"""Hypothesis strategies over what costs no compiling: sizes, stacks, formats and blocks."""

from hypothesis import strategies as st

from tests import factories
from tests.engine.cases import STACKS, VARIANTS

# Either side of the vector widths and of the tiles.
WIDTHS = st.sampled_from([1, 2, 3, 6, 8, 12, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 80])
BATCHES = st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 17])
STEPS = st.integers(1, 7)
THREADS = st.integers(1, 3)
_BLOCKS = st.sampled_from([1, 2, 3, 4, 16, 64])


@st.composite
def descriptors(draw, variants=VARIANTS, **fixed):
    fields = draw(st.sampled_from(list(variants.values()))) | draw(
        st.sampled_from(list(STACKS.values()))
    )
    if "projection_size" in fields:
        fields["projection_size"] = draw(WIDTHS)
    fields |= {
        "input_size": draw(WIDTHS),
        "hidden_size": draw(WIDTHS),
        "activation_format": draw(st.sampled_from(["tnc", "ntc", "packed"])),
        "weight_format": draw(st.sampled_from(["ck", "packed"])),
        **{f"block_{axis}": draw(_BLOCKS) for axis in "nck"},
    }
    return factories.descriptor(**fields | fixed)
