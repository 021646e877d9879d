from pathlib import Path

from rnncell.graphs.tracing import COMPILED_OPERATORS
from rnncell.graphs.tracing.limits import NEWEST_OPSET, OLDEST_OPSET

MANUAL = Path(__file__).parents[2] / "docs" / "graphs.md"


def test_the_manual_lists_the_compiled_operators():
    _, section = MANUAL.read_text(encoding="utf-8").split("## Operators of slot programs\n\n")
    introduction, names, *_ = section.split("\n\n")
    assert f"opsets {OLDEST_OPSET} to {NEWEST_OPSET}" in introduction
    assert tuple(names.replace(",", "").rstrip(".").split()) == COMPILED_OPERATORS
