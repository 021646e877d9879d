"""The benchmarks' harness. Their figures are not tested."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import page
from benchmarks.table import Table
from benchmarks.timing import Contender, check_agreement
from tests import optional

ROOT = Path(__file__).parents[1]


def giving(name, *outputs):
    return Contender(name, lambda: map(np.array, outputs))


@pytest.mark.parametrize("wrong", [[1.0, 2.001], [1.0, np.nan], [[1.0, 2.0]]])
def test_a_contender_that_computes_something_else_is_refused(wrong):
    right = giving("right", [0.0], [1.0, 2.0])
    check_agreement([right, giving("rounded", [0.0], [1.0, 2.00001])])
    with pytest.raises(AssertionError, match="wrong and right differ in output 1"):
        check_agreement([right, giving("wrong", [0.0], wrong)])


def test_a_summary_covers_the_chosen_rows_that_have_the_column():
    rows = [{"n": 1, "lead": 1.0}, {"n": 2, "lead": 4.0}, {"n": 3}, {"n": 16, "lead": 100.0}]
    table = Table("Leads", rows)
    table.summarize("lead", "small", lambda row: row["n"] <= 4)
    assert table.notes == ["lead, small (2): geometric mean **2.00**, 1.00 to 4.00"]


def test_rewriting_a_section_leaves_the_rest(tmp_path):
    text = "top\n<!-- begin a -->{}<!-- end a -->\n<!-- begin b -->kept<!-- end b -->\n"
    path = tmp_path / "page.md"
    path.write_text(text.format("old"))
    page.rewrite(path, "a", "new")
    with pytest.raises(ValueError, match="no section"):
        page.rewrite(path, "c", "lost")
    assert path.read_text() == text.format("\n\nnew\n\n")


@pytest.mark.slow
def test_a_run_checks_against_the_peers_and_fills_the_page(tmp_path, shared):
    for peer in "torch", "onnxruntime", "openvino", "matplotlib":
        optional.module(peer)
    path = Path(shutil.copy(ROOT / "docs/performance.md", tmp_path))
    results = tmp_path / "results.json"
    suites = ["tiny", "ragged", "binding", "models", "sequences", "accuracy"]
    options = ["--threads", "1", "--seconds", "0.001", "--page", path, "--json", results]
    subprocess.run([sys.executable, "-m", "benchmarks", *suites, *options], cwd=ROOT, check=True)
    tables = json.loads(results.read_text())
    for suite in suites:
        assert tables[suite]
        for table in tables[suite]:
            assert Table(**table).markdown() in path.read_text()
