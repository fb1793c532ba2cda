"""Turns what a configuration file says into a dataclass, and says which key or value is wrong if one is."""

from __future__ import annotations

import dataclasses
import enum
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from lampwork.errors import SettingsError
from lampwork.settings import unknown


def plain(value: Any) -> Any:
    """Dicts and lists in place of other containers. Reading OmegaConf's resolves their interpolations."""
    if isinstance(value, Mapping):
        return {key: plain(value[key]) for key in value}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple):
        return [plain(item) for item in value]
    return value


def make_config(config_class: type, values: Mapping[str, Any]) -> Any:
    fields = {field.name: field for field in dataclasses.fields(config_class) if field.init}
    for key in values:
        if not fields:
            raise SettingsError(f"unknown key {key!r}: {config_class.__name__} has none")
        if key not in fields:
            raise unknown("key", key, fields)
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise SettingsError(f"the key {name!r} is missing")
    try:
        hints = typing.get_type_hints(config_class)
    except NameError:  # a string annotation that names a local class
        hints = {name: field.type for name, field in fields.items()}
    return config_class(**{key: _converted(value, hints[key], key) for key, value in values.items()})


def _converted(value: Any, hint: Any, key: str) -> Any:
    """The value as the annotated type. One that no configuration file could spell is taken on trust."""
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if value is None and types.NoneType in parts:
            return None
        errors = []
        for part in parts:
            try:
                return _converted(value, part, key)
            except SettingsError as error:
                errors.append(error)
        if isinstance(value, dict | list):
            raise errors[0]
    elif origin is typing.Literal:
        if value not in parts:
            raise unknown(key, value, map(str, parts))
        return value
    elif not isinstance(origin, type) or origin is Any:
        return value
    elif dataclasses.is_dataclass(origin) and isinstance(value, dict):
        return make_config(origin, value)
    elif issubclass(origin, enum.Enum) and isinstance(value, str):
        if value not in origin.__members__:
            raise unknown(key, value, origin.__members__)
        return origin[value]
    elif origin in (list, tuple, Sequence) and isinstance(value, list | tuple):
        if len(parts) == 1 or parts[1:] == (...,):
            value = [_converted(item, parts[0], f"{key}[{at}]") for at, item in enumerate(value)]
        return tuple(value) if origin is tuple else list(value)
    elif value is None and origin in (dict, list):  # a key with nothing under it
        return origin()
    elif isinstance(value, bool) and origin in (int, float):
        pass
    elif isinstance(value, origin) or (origin is float and isinstance(value, int)):
        return value
    raise SettingsError(f"{key} must be {hint.__name__ if isinstance(hint, type) else hint}, not {value!r}")
