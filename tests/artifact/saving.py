"""What the tests of saved files share."""

import json
import os
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import lampwork
from lampwork.artifact import container


def saved(folder, model, *examples, weights=True, targets=None, **arguments):
    """The path of a file that was saved without a warning."""
    path = folder / "model.lamp"
    with torch.no_grad(), warnings.catch_warnings(action="error", category=lampwork.LampworkWarning):
        lampwork.save(lampwork.precompile(model, *examples, **arguments), path, weights=weights, targets=targets)
    return path


def as_arrays(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().numpy(), value)


def assert_agrees(loaded, model, *args, **kwargs):
    """With tensors, and with arrays."""
    with torch.no_grad():
        expected = model(*args, **kwargs)
    result = loaded(*args, **kwargs)
    torch.testing.assert_close(result, expected, check_stride=False)
    arrays = loaded(*as_arrays(args), **as_arrays(kwargs))
    torch.testing.assert_close(arrays, as_arrays(expected))
    assert isinstance(arrays, np.ndarray) == isinstance(result, torch.Tensor)


def rewritten(path, change):
    """A copy with valid checksums, after `change` has had its sections, those that are JSON as values."""
    source = container.Container.open(path)
    with open(path, "rb") as file:
        table = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    del table["__metadata__"]
    tensors, sections = {}, {}
    for name, entry in table.items():
        data = source.memory[slice(*source.span(name))]
        if name.startswith(container.SECTION_PREFIX):
            section = name.removeprefix(container.SECTION_PREFIX)
            sections[section] = data if section.startswith("code/") else json.loads(data)
        else:
            tensors[name] = container.Entry(entry["dtype"], entry["shape"], memoryview(data))
    change(sections)
    copy = path.with_name("rewritten.lamp")
    with open(copy, "wb") as file:
        encoded = {name: part if type(part) is bytes else json.dumps(part).encode() for name, part in sections.items()}
        container.write_to(file, tensors, encoded)
    return copy


def run_python(source, *arguments, flags=(), **environment):
    command = [sys.executable, *flags, "-c", textwrap.dedent(source), *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout
