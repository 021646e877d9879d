"""Peers, programs and data that some tests need. Missing ones skip, unless all must run."""

import importlib
import importlib.util
import os
import shutil
import subprocess

import pytest


def missing(what):
    if os.environ.get("RNNSERVE_TEST_ALL") == "1":
        pytest.fail(f"{what} is missing, and RNNSERVE_TEST_ALL=1 allows no skip")
    pytest.skip(f"{what} is missing", allow_module_level=True)


def module(name):
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        missing(f"the module {name}")
    return importlib.import_module(name)


def program(name):
    return shutil.which(name) or missing(f"the program {name}")


def node():
    found = program("node")
    version = subprocess.check_output([found, "--version"], text=True)
    major = int(version.removeprefix("v").partition(".")[0])
    return found if major >= 26 else missing("Node 26")
