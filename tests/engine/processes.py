"""Fresh interpreters, for what is settled at import or could take the test run down with it."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments, timeout=240, **environment):
    """What the interpreter prints. It must exit cleanly."""
    command, environment = [sys.executable, *arguments], os.environ | environment
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout.strip()
