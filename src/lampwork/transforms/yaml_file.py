"""Reads a YAML file as Hydra and OmegaConf would, since that is what training configurations are written for."""

from __future__ import annotations

import os
import re
from typing import Any

from lampwork.errors import LampworkError, SettingsError

try:
    import yaml
except ImportError as error:
    raise LampworkError("Reading a YAML file needs PyYAML: pip install pyyaml") from error


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> Any:
        """PyYAML would silently keep the last of two equal keys, as when an entry's `-` has been left out."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return node


# PyYAML takes `1e-3` for a string, as it wants a point and a signed exponent.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)


def read_yaml(path: str | os.PathLike[str], section: str) -> Any:
    """The file's contents, with the interpolations in that section resolved."""
    name = os.fspath(path)
    with open(path, "rb") as file:  # PyYAML tells UTF-8 from UTF-16
        try:
            document = yaml.load(file, _Loader)
        except yaml.YAMLError as error:
            file.seek(0)
            raise SettingsError(f"{name} is not valid YAML: {error}{_hint(error, file.read())}") from error
    if not isinstance(document, dict | list):
        raise SettingsError(f"{name} has no {section!r}: it {'is empty' if document is None else 'has no keys'}")
    if isinstance(document, dict) and "${" in str(document.get(section)):
        document[section] = _interpolated(document, section, name)
    return document


def _hint(error: Exception, content: bytes) -> str:
    """The causes that can't be seen in an editor."""
    if isinstance(error, yaml.reader.ReaderError):
        return ". Save it as UTF-8."
    before, found, _ = content.partition("\N{NO-BREAK SPACE}".encode())
    return f". Line {len((before + found).splitlines())} has a no-break space." if found else ""


def _interpolated(document: dict[Any, Any], section: str, name: str) -> Any:
    try:
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException
    except ImportError as error:
        raise LampworkError(f"The ${{...}} in {name} needs OmegaConf: pip install omegaconf") from error
    try:
        value = OmegaConf.create(document, flags={"allow_objects": True})[section]
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException as error:
        raise SettingsError(f"{name}: {error}") from error
