import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="session")
def python():
    """Runs Python in a fresh process, since Triton chooses between its interpreter and its compiler once."""
    pytest.importorskip("triton")

    def run(*arguments, interpret):
        settings = {"TRITON_INTERPRET": str(int(interpret)), "TRITON_DISABLE_LINE_INFO": "1", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [sys.executable, *arguments], env=os.environ | settings, cwd=ROOT, capture_output=True, text=True
        )
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return done.stdout

    return run
