"""What the command line chooses for every suite."""

import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    threads: list[int]
    only: re.Pattern[str]
    seconds: float
    seed: int

    def select[Case](self, cases: Iterable[Case]) -> list[Case]:
        return [case for case in cases if self.only.search(str(case))]


def on_threads(title: str, threads: int) -> str:
    return f"{title}, {threads} thread{'s' if threads > 1 else ''}"
