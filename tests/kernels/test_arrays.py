"""The start-up check of where an array keeps its data pointer."""

import pytest

from rnncell.cpu.emit.arrays import DATA_OFFSET, check_data_offset


def test_only_the_true_offset_passes():
    check_data_offset(DATA_OFFSET)
    for offset in DATA_OFFSET - 8, DATA_OFFSET + 8:
        with pytest.raises(ImportError, match=f"data pointer at byte {offset}"):
            check_data_offset(offset)
