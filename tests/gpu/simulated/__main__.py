"""Runs a script on the simulated GPU: `PYTHONPATH=tests python -m gpu.simulated SCRIPT [ARGUMENT ...]`."""

import runpy
import sys
from pathlib import Path

if len(sys.argv) < 2:
    sys.exit(__doc__)
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
