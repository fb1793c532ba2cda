"""Importing this gives a CPU build of PyTorch a simulated NVIDIA GPU: `pytest -p gpu.simulated tests/gpu/on_device`.

Tensors are really on "cuda", so PyTorch picks the operators that it picks there, draws from the GPU's generator, and
runs backward passes on the GPU's thread. Kernels are compiled to cubins and launched through a model of the driver,
which runs their PTX thread by thread. It needs Linux and a C++ compiler, and must be imported before torch is.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path


def _build():
    source, torch = Path(__file__).with_name("device.cpp"), Path(importlib.util.find_spec("torch").origin).parent
    key = hashlib.sha256(source.read_bytes() + f"{torch} {importlib.metadata.version('torch')}".encode()).hexdigest()
    built = source.parents[3] / "build" / f"simulated-gpu-{key[:16]}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        unfinished = built.with_suffix(f".{os.getpid()}")
        linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run(
            ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", source, *linking, "-o", unfinished],
            check=True,
        )
        unfinished.rename(built)
    return built


def _install():
    assert "torch" not in sys.modules, "PyTorch looks for devices only once"
    library = ctypes.CDLL(_build())
    if folder := os.environ.get("LAMPWORK_TEST_TRITON"):
        sys.path.append(folder)

    from gpu.simulated import launching, operators, runtime

    runtime.install(library)
    operators.install(library)
    launching.install()


_install()
