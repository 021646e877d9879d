"""Rewrite constraints.txt with the newest versions that pyproject.toml allows, extras and all."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PINS = ROOT / "constraints.txt"
HEADER = "# Written by `make pin` from pyproject.toml, which says what is installed.\n"


def pin(name: str, version: str) -> str:
    # A local label, as in torch's "+cpu", names one index's build and not a release.
    return f"{re.sub(r'[-_.]+', '-', name).lower()}=={version.partition('+')[0]}"


def resolve(requirements: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        install = [f"{folder}/bin/python", "-m", "pip", "install", "--quiet"]
        subprocess.run([*install, "--upgrade", "pip"], check=True)
        dry_run = [*install, "--dry-run", "--ignore-installed", "--report", "-"]
        report = json.loads(subprocess.check_output([*dry_run, *requirements], cwd=ROOT))
    packages = [package["metadata"] for package in report["install"] if not package["is_direct"]]
    return sorted(pin(package["name"], package["version"]) for package in packages)


def rewrite(keep: bool) -> None:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    oldest = settings["project"]["requires-python"].removeprefix(">=")
    if not sys.version.startswith(f"{oldest}."):
        sys.exit(f"pins must install on Python {oldest}, so use it: make pin PYTHON=python{oldest}")
    extras = ",".join(settings["project"]["optional-dependencies"])
    groups = [f"--group={group}" for group in settings["dependency-groups"]]
    requirements = ["pip", f".[{extras}]", *groups]
    if keep:
        requirements.append(f"--constraint={PINS}")
    PINS.write_text(HEADER + "\n".join(resolve(requirements)) + "\n")


def check() -> None:
    ours_and_venvs = "rnnserve", "setuptools"
    installed = {pin(d.name, d.version) for d in distributions() if d.name not in ours_and_venvs}
    if unpinned := installed - set(PINS.read_text().splitlines()):
        sys.exit(f"not in {PINS.name}: {', '.join(sorted(unpinned))}; run `make pin`")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if an installed one is unpinned")
    parser.add_argument("--keep", action="store_true", help="add and drop pins, but upgrade none")
    options = parser.parse_args()
    if options.check:
        check()
    else:
        rewrite(options.keep)
