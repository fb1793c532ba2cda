"""Captures each operator in PyTorch's OpInfo database, and calls it again with other values.

usage: python benchmarks/capture_operators.py [--samples N] [--shard I/N] [NAME...]

It looks for C code that reads or writes a tensor behind the recorder's back. The graph runs in PyTorch, so any
difference from eager is the capture's. It needs the `expecttest` package.
"""

import argparse
import collections
import itertools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import lampwork


def copied(tensor, change=False):
    if tensor.layout is not torch.strided or 0 in tensor.stride():
        return tensor
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    values = tensor.flatten().flip(0).view(tensor.shape) if change else tensor
    return copy.copy_(values * 0.75 if change and tensor.is_floating_point() else values)


def outcome(function, arguments, change):
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: copied(tensor, change), arguments)
    torch.manual_seed(change)
    try:
        return function(*args, **kwargs), args[0] if isinstance(args[0], torch.Tensor) else None
    except Exception as error:
        return type(error).__name__


def strides(result):
    tensors = [
        t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.layout is torch.strided and t.numel()
    ]
    return [[stride for size, stride in zip(t.shape, t.stride()) if size > 1] for t in tensors]


def judge(function, sample):
    """Whether the sample was proved. Raises if a call differs from eager's."""
    fast = lampwork.compile(function, backend=lambda graph, inputs: graph.forward, dynamic=False)
    arguments = (sample.input, *sample.args), sample.kwargs
    for change in (False, True, False):
        got, expected = outcome(fast, arguments, change), outcome(function, arguments, change)
        if isinstance(got, str) or isinstance(expected, str):
            assert got == expected, f"{got!r:.100}, where eager gives {expected!r:.100}"
        else:
            torch.testing.assert_close(got, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
            assert strides(got) == strides(expected), f"strides {strides(got)}, where eager gives {strides(expected)}"
        if not lampwork.versions(fast) or fast._dispatcher._handed_over:
            return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    shard, shards = map(int, options.shard.split("/"))
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for op in op_db[shard::shards]:
        dtype = next((d for d in (torch.float32, torch.int64) if d in op.supported_dtypes("cpu")), None)
        if dtype is None or "empty" in op.name or (options.names and op.name not in options.names):
            continue
        # Random operators are wrapped in a function that sets the seed, which no graph can hold.
        wrapped = getattr(op.op, "__code__", None) and "wrapper_set_seed" in op.op.__code__.co_names
        for function in filter(None, [seedless(op.op) if wrapped else op.op, None if wrapped else op.inplace_variant]):
            for position, sample in enumerate(itertools.islice(op.sample_inputs("cpu", dtype), options.samples)):
                if position % 2 and isinstance(sample.input, torch.Tensor) and sample.input.layout is torch.strided:
                    sample.input = sample.input.mT.contiguous().mT if sample.input.dim() > 1 else sample.input
                try:
                    counts["proved" if judge(function, sample) else "unproved"] += 1
                except Exception as error:
                    counts["wrong"] += 1
                    print(f"{op.full_name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
                    break
    print(dict(counts))
    return int(counts["wrong"] > 0)


def seedless(function):
    scope = function.__globals__ | {"wrapper_set_seed": lambda op, *args, **kwargs: op(*args, **kwargs)}
    return type(function)(function.__code__, scope, None, function.__defaults__, function.__closure__)


if __name__ == "__main__":
    sys.exit(main())
