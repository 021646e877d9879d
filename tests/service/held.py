"""`python -P held.py FILE serve ...`: a server whose engine waits until FILE exists.

So a test finds work under way for as long as it likes, however fast the machine is.
"""

import sys
import time
from pathlib import Path

import rnncell
from rnnserve.cli import app


def held(method, release):
    def call(*args, **kwargs):
        while not release.exists():
            time.sleep(0.01)
        return method(*args, **kwargs)

    return call


if __name__ == "__main__":
    for name in "forward", "step":
        setattr(rnncell.Cell, name, held(getattr(rnncell.Cell, name), Path(sys.argv[1])))
    app(sys.argv[2:], prog_name="rnnserve")
