"""Running code in a fresh interpreter."""

import os
import subprocess
import sys
from textwrap import dedent


def run(*command, cwd=None, **environment):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, cwd=cwd, env=os.environ | environment
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_python(code, **environment):
    return run(sys.executable, "-c", dedent(code), **environment)
