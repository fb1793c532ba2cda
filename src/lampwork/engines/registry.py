"""Finds an engine by its name."""

from __future__ import annotations

from importlib import metadata, util

from lampwork.engines.interface import Engine
from lampwork.errors import SettingsError
from lampwork.settings import NATIVE, Settings, unknown

_GROUP = "lampwork.engines"
_BUILT_IN = {
    "onnxruntime": "lampwork.engines.onnx_runtime:OnnxRuntime",
    "tensorrt": "lampwork.engines.tensor_rt:TensorRT",
}


def engine_names() -> list[str]:
    return list(dict.fromkeys([NATIVE, *_BUILT_IN, *sorted(metadata.entry_points(group=_GROUP).names)]))


def load_engine(settings: Settings) -> Engine:
    """Raises `SettingsError` for an engine that is unknown or can't run here: that is never a quiet fallback."""
    name = settings.engine
    if name in _BUILT_IN:
        entry = metadata.EntryPoint(name, _BUILT_IN[name], _GROUP)
    elif name in (entries := metadata.entry_points(group=_GROUP)).names:
        entry = entries[name]
    else:
        raise unknown("engine", name, engine_names())
    try:
        kind = entry.load()
    except ImportError as error:
        raise SettingsError(f"engine={name!r} is installed, but can't be imported: {error}") from error
    engine: Engine = kind(settings.precision, dict(settings.engine_options))
    if util.find_spec("onnx") is None:
        raise SettingsError(f"engine={name!r} takes its blocks as ONNX: pip install onnx")
    return engine
