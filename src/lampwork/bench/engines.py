"""The engines that can be compared. A new one is a function and a row of `ENGINES`.

Everything slow is imported inside those functions, so that its cost lands in that engine's first call.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from torch.export import ExportedProgram

    ArrayFunction = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

# Exporters drop unused inputs, so each that is left carries its position in its name.
_INPUT_PREFIX = "bench_input_"


@dataclass(frozen=True, kw_only=True)
class _Engine:
    packages: tuple[str, ...] = ()
    needs_cxx: bool = False
    by_default: bool = True
    ours: bool = False

    def lacks(self) -> str | None:
        """What must be installed before this engine can run, if anything."""
        if missing := [package for package in self.packages if find_spec(package) is None]:
            return f"not installed: pip install {' '.join(missing)}"
        if self.needs_cxx and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl"))):
            return "needs a C++ compiler"
        return None


@dataclass(frozen=True)
class TorchEngine(_Engine):
    """Takes the model and returns a callable that stands in for it."""

    compile: Callable[[Any], Callable[..., Any]]


@dataclass(frozen=True)
class ExportedEngine(_Engine):
    """One process exports the model to a folder. Another, without torch, loads it to run on so many threads."""

    export: Callable[[ExportedProgram, Path], None]
    load: Callable[[Path, int], ArrayFunction]


def _lampwork(model: Any) -> Callable[..., Any]:
    import lampwork

    return lampwork.compile(model)


def _torch_compile(model: Any, backend: str) -> Callable[..., Any]:
    import torch

    return torch.compile(model, backend=backend)


def _inductor_tuned(model: Any) -> Callable[..., Any]:
    import torch
    from torch._inductor import config

    config.freezing = True  # Dynamo reads this too, so it can't be an option of the call
    return torch.compile(model, mode="max-autotune-no-cudagraphs")


def _export_onnx(program: ExportedProgram, folder: Path) -> None:
    import torch

    names = [f"{_INPUT_PREFIX}{index}" for index in range(len(program.graph_signature.user_inputs))]
    torch.onnx.export(program, f=folder / "model.onnx", input_names=names, dynamo=True, verbose=False)


def _load_onnxruntime(folder: Path, threads: int) -> ArrayFunction:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    positions = {used.name: int(used.name.removeprefix(_INPUT_PREFIX)) for used in session.get_inputs()}
    return lambda arrays: session.run(None, {name: arrays[index] for name, index in positions.items()})


def _import_openvino() -> Any:
    # OpenVINO reports usage on import, unless its telemetry package is absent: then it falls back on a stub.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def _export_openvino(program: ExportedProgram, folder: Path) -> None:
    openvino = _import_openvino()
    model = openvino.convert_model(program)
    for index, (name, example) in enumerate(zip(program.graph_signature.user_inputs, program.example_inputs[0])):
        for port in model.inputs:
            if name in port.names:
                port.node.friendly_name = f"{_INPUT_PREFIX}{index}"
                port.node.set_partial_shape(openvino.PartialShape(list(example.shape)))  # as fixed as the others'
    model.validate_nodes_and_infer_types()
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)


def _load_openvino(folder: Path, threads: int) -> ArrayFunction:
    # Left alone, it computes in bfloat16 on processors that have it.
    config = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    model = _import_openvino().Core().compile_model(folder / "model.xml", "CPU", config)
    positions = [int(port.node.friendly_name.removeprefix(_INPUT_PREFIX)) for port in model.inputs]
    infer = partial(model.create_infer_request().infer, share_inputs=True, share_outputs=True)
    return lambda arrays: infer([arrays[index] for index in positions]).to_tuple()


ENGINES: dict[str, TorchEngine | ExportedEngine] = {
    "eager": TorchEngine(lambda model: model),
    "lampwork": TorchEngine(_lampwork, ours=True),
    "lampwork-backend": TorchEngine(lambda model: _torch_compile(model, "lampwork"), ours=True, by_default=False),
    "inductor": TorchEngine(lambda model: _torch_compile(model, "inductor"), needs_cxx=True),
    "inductor-tuned": TorchEngine(_inductor_tuned, needs_cxx=True, by_default=False),
    "onnxruntime": ExportedEngine(_export_onnx, _load_onnxruntime, packages=("onnxruntime", "onnx", "onnxscript")),
    "openvino": ExportedEngine(_export_openvino, _load_openvino, packages=("openvino",)),
}


def default_engines() -> list[str]:
    return [name for name, engine in ENGINES.items() if engine.by_default and not engine.lacks()]
