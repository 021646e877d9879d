"""Benchmarks beside the peers; `python -m benchmarks --help` lists them. They need Linux."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
