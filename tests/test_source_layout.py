"""What keeps the source easy to find one's way in."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [path for folder in ("engine", "service") for path in (ROOT / folder).rglob("*.py")]


def test_no_package_has_more_than_ten_loose_files():
    counts = Counter(str(path.parent.relative_to(ROOT)) for path in SOURCES)
    assert {package: count for package, count in counts.items() if count > 10} == {}


def test_a_class_name_has_one_meaning():
    counts = Counter(
        node.name
        for path in SOURCES
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    twice = {name for name, count in counts.items() if count > 1}
    assert twice == {"Quantized"}  # the engine's and the client's, which must not need the engine
