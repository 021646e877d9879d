"""The processor time of a server that gets no requests, by the number of its cells."""

import argparse
import time
from pathlib import Path

import httpx

from benchmarks.load import servers
from benchmarks.table import Row, Table
from rnnserve.service import CHORE_INTERVAL

COUNTS = 1, 1000


def _processor_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.idle", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="for each number of cells")
    seconds, rows = parser.parse_args().seconds, list[Row]()
    saved = servers.lstm().to_bytes()
    with (
        servers.process(servers.core_for_servers()) as (port, pid, _),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        for count in COUNTS:
            for number in range(count):
                http.put(f"/v1/cells/c{number}", content=saved).raise_for_status()
            time.sleep(2 * CHORE_INTERVAL)  # in which it looks at what has changed
            before = _processor_seconds(pid)
            time.sleep(seconds)
            share = (_processor_seconds(pid) - before) / seconds
            rows.append({"cells": count, "% of a core": 100 * share})
    print(Table("An idle server", rows).markdown())


if __name__ == "__main__":
    main()
