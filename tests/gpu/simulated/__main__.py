"""Runs a script on the simulated GPU: `PYTHONPATH=tests python -m gpu.simulated SCRIPT [ARGUMENT ...]`."""

import os
import runpy
import sys
from pathlib import Path

if len(sys.argv) < 2:
    sys.exit(__doc__)
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
# So that the processes which it starts have the GPU too.
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).with_name("inherited")), *sys.path[1:]])
runpy.run_path(sys.argv[0], run_name="__main__")
