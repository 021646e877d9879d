"""pyproject.toml names all that the source imports, and constraints.txt agrees with it."""

import ast
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [line for extra in PROJECT["optional-dependencies"].values() for line in extra]
DECLARED = [Requirement(line) for line in PROJECT["dependencies"] + EXTRAS]


def imported_modules():
    for path in [*ROOT.glob("engine/**/*.py"), *ROOT.glob("service/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                yield node.module


def distribution_of(module):
    """None for our own modules and Python's."""
    top, *rest = module.split(".")
    if top in ("rnncell", "rnnserve", *sys.stdlib_module_names):
        return None
    if top == "cuda":  # a namespace that several distributions share
        return f"cuda-{rest[0]}"
    return {"cupy": "cupy-cuda13x", "google": "protobuf"}.get(top, top.replace("_", "-"))


def test_every_import_is_declared():
    needed = set(map(distribution_of, imported_modules())) - {None}
    assert "numba" in needed
    assert needed <= {requirement.name for requirement in DECLARED}


def test_the_client_alone_requires_the_same_releases():
    client = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]
    extras = [line for extra in client["optional-dependencies"].values() for line in extra]
    assert set(client["dependencies"] + extras) <= set(PROJECT["dependencies"])
    assert client["requires-python"] == PROJECT["requires-python"]


def test_every_requirement_has_a_pin_that_meets_it():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in DECLARED:
        assert pins[requirement.name] in requirement.specifier, requirement
