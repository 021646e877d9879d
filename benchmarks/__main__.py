"""Time the engine beside PyTorch, ONNX Runtime and OpenVINO, and print Markdown tables."""

import argparse
import json
import logging
import os
import re
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import chart, machine, page, real_models
from benchmarks.options import Options
from benchmarks.suites import NEED_REAL_MODELS, SUITES
from benchmarks.table import Table
from benchmarks.timing import log


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    add("--threads", nargs="+", type=int, default=[1, 2], metavar="N", help="default: 1 2")
    add("--only", type=re.compile, default="", metavar="REGEX", help="cases by name: 'gru.* N1\\b'")
    add("--seconds", type=float, default=0.1, help="per contender and case (default: %(default)s)")
    add("--seed", type=int, default=0, help="draws the shapes of the suite `random`")
    add("--json", type=Path, metavar="FILE", help="write the tables there too")
    add("--page", type=Path, metavar="FILE", help="rewrite the suites' sections of this page")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {min(unknown)}; choose from {', '.join(SUITES)}")
    possible = [
        s for s in SUITES if s not in NEED_REAL_MODELS or real_models.VARIABLE in os.environ
    ]
    if impossible := [s for s in arguments.suites or SUITES if s not in possible]:
        need = f"the real models need {real_models.VARIABLE}, the folder that holds models/"
        if arguments.suites:
            parser.error(need)
        print(f"leaving out {' and '.join(impossible)}: {need}", file=sys.stderr)
    arguments.suites = arguments.suites or possible
    if not all(1 <= threads <= machine.cores() for threads in arguments.threads):
        parser.error(f"--threads must be from 1 to {machine.cores()}, the number of cores")
    if arguments.seconds <= 0:
        parser.error("--seconds must be above 0")
    if arguments.page and arguments.only.pattern:
        parser.error("--page takes whole suites, so it cannot go with --only")
    return arguments


def publish(path: Path, suite: str, tables: list[Table]) -> None:
    parts = [table.markdown() for table in tables]
    if suite == "forward":
        picture = path.with_suffix(".svg")
        chart.draw(tables, picture)
        parts.insert(0, f"![The lead over the fastest peer on each shape]({picture.name})")
    parts.append(f"From `make bench SUITES={suite}` on {machine.cpu_name()}.")
    page.rewrite(path, suite, "\n\n".join(parts))


def main() -> None:
    arguments = parse_arguments()
    options = Options(arguments.threads, arguments.only, arguments.seconds, arguments.seed)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False

    parts = [{"part": part, "here": text} for part, text in machine.describe().items()]
    setup = Table("Hardware and software", parts)
    print(setup.markdown(), end="\n\n", flush=True)
    results: dict[str, list[Table]] = {"machine": [setup]}
    for suite in arguments.suites:
        tables = results[suite] = []
        for table in SUITES[suite](options):
            if table.rows:
                print(table.markdown(), end="\n\n", flush=True)
                tables.append(table)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, default=asdict, indent=1))
        if arguments.page:
            page.rewrite(arguments.page, "machine", setup.markdown())
            publish(arguments.page, suite, tables)


if __name__ == "__main__":
    main()
