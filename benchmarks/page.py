"""Rewrites the generated sections of a Markdown page.

`python -m benchmarks.page PAGE SECTION` takes the text from standard input.
"""

import sys
from pathlib import Path


def rewrite(page: Path, section: str, text: str) -> None:
    """Replace what stands between `<!-- begin SECTION -->` and `<!-- end SECTION -->`."""
    begin, end = f"<!-- begin {section} -->", f"<!-- end {section} -->"
    before, _, rest = page.read_text("utf-8").partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page} has no section between {begin} and {end}")
    page.write_text(f"{before}{begin}\n\n{text}\n\n{end}{after}", "utf-8")


if __name__ == "__main__":
    rewrite(Path(sys.argv[1]), sys.argv[2], sys.stdin.read().strip())
