"""The table of transforms, and lists of them built from configuration."""

from __future__ import annotations

import abc
import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch

from lampwork.errors import LampworkWarning, SettingsError
from lampwork.settings import unknown
from lampwork.transforms.configs import make_config, plain

_SECTION = "model_transforms"


class BaseModelTransform(abc.ABC):
    """One step from a model to a model. `cfg` is its config class's instance, a mapping, or None for the defaults."""

    config_class: ClassVar[type | None] = None  # set by `register_model_transform`

    def __init__(self, cfg: Any = None) -> None:
        expected = self.config_class
        if expected is not None and not isinstance(cfg, expected):
            if cfg is not None and not isinstance(cfg, Mapping):
                raise SettingsError(f"{type(self).__name__} takes a {expected.__name__} or a mapping, not {cfg!r}")
            cfg = make_config(expected, {key: value for key, value in plain(cfg or {}).items() if key != "_name"})
        self.cfg = cfg

    @abc.abstractmethod
    def apply(self, model: torch.nn.Module, **kwargs: Any) -> torch.nn.Module:
        """The model to use from now on, which may be the same one. Keywords that it has no use for are ignored."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.cfg!r})"


Transform = TypeVar("Transform", bound=type[BaseModelTransform])
_transforms: dict[str, type[BaseModelTransform]] = {}


def register_model_transform(name: str, config_class: type) -> Callable[[Transform], Transform]:
    """A class decorator, after which an entry with this `_name` builds that class from the dataclass given."""
    if not isinstance(name, str) or not name:
        raise SettingsError(f"a transform's name must be a string, not {name!r}")
    if not (isinstance(config_class, type) and dataclasses.is_dataclass(config_class)):
        raise SettingsError(f"the config class of {name!r} must be a dataclass, not {config_class!r}")

    def register(transform: Transform) -> Transform:
        if not (isinstance(transform, type) and issubclass(transform, BaseModelTransform)):
            raise SettingsError(f"{transform!r} must be a subclass of BaseModelTransform")
        known = _transforms.get(name, transform)
        # The same class defined again, as when a notebook's cell is run twice, replaces itself.
        if (known.__module__, known.__qualname__) != (transform.__module__, transform.__qualname__):
            raise SettingsError(f"the name {name!r} already belongs to {known.__module__}.{known.__qualname__}")
        transform.config_class = config_class
        _transforms[name] = transform
        return transform

    return register


def build_model_transforms(source: Any) -> list[BaseModelTransform]:
    """`source` is a list of entries, a mapping that has one under `model_transforms`, or the path of such a YAML file.

    An entry is a mapping of `_name` and that transform's keys, or a transform that is already built.
    """
    if isinstance(source, str | os.PathLike):
        from lampwork.transforms.yaml_file import read_yaml

        source = read_yaml(source, _SECTION)
    if isinstance(source, Mapping):
        if _SECTION not in source:
            raise SettingsError(f"the configuration has no {_SECTION!r}, only {', '.join(map(repr, source))}")
        source = [] if source[_SECTION] is None else source[_SECTION]
    if not isinstance(source, Sequence) or isinstance(source, str):
        raise SettingsError(f"{_SECTION} must be a list, not {source!r}")
    transforms = []
    for position, entry in enumerate(source):
        try:
            transforms.append(_build(entry))
        except SettingsError as error:
            raise SettingsError(f"{_SECTION}[{position}]: {error}") from None
    return transforms


def _build(entry: Any) -> BaseModelTransform:
    if isinstance(entry, BaseModelTransform):
        return entry
    if not isinstance(entry, Mapping) or "_name" not in entry:
        raise SettingsError(f"an entry must be a mapping with the key '_name', not {entry!r}")
    values = plain(entry)
    name = values.pop("_name")
    if not isinstance(name, str) or name not in _transforms:
        raise unknown("transform", name, _transforms)
    transform = _transforms[name]
    assert transform.config_class is not None
    return transform(make_config(transform.config_class, values))


def apply_model_transforms(model: torch.nn.Module, source: Any, **kwargs: Any) -> torch.nn.Module:
    """Applies, in order, what `build_model_transforms` makes of `source`. Each transform gets the keywords."""
    transforms = build_model_transforms(source)
    if any(isinstance(transform, _transforms["compile"]) for transform in transforms[:-1]):
        warnings.warn(
            f"'compile' is not the last of the {_SECTION}, so it doesn't see what the later ones do. Move it last.",
            LampworkWarning,
            stacklevel=2,
        )
    for transform in transforms:
        model = transform.apply(model, **kwargs)
        if model is None:
            raise TypeError(f"{type(transform).__name__}.apply must return the model")
    return model
