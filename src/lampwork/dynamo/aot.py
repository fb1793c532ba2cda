"""What the back end gives `torch.compile(...).aot_compile`, which PyTorch can then save and load."""

from __future__ import annotations

import pickle
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.aot_compile_types import GraphModuleSerializableCallable, SerializableCallable

from lampwork import _torch
from lampwork.artifact import container
from lampwork.artifact.arguments import Match, by_name, describe, describe_call, solve
from lampwork.artifact.loading import BadValue, LoadedModel
from lampwork.artifact.manifest import (
    Parameters,
    Pattern,
    SavedVersion,
    VersionEntry,
    decode_version,
    encode_version,
    inputs_of,
)
from lampwork.artifact.writing import FileBuilder, PortableEmitter, parse_targets
from lampwork.artifact.writing.weights import dtype_name
from lampwork.building import version as records
from lampwork.dynamo import specs
from lampwork.errors import ArtifactError, MissError
from lampwork.graph.normal_form import TensorSpec
from lampwork.ir.index import Index, Symbol, symbols
from lampwork.program.conditions import Conditions
from lampwork.program.constants import NotConstant
from lampwork.program.data import Constant, Program, ReadSize, Require, TensorType
from lampwork.program.numbers import Arithmetic, Named, number_of
from lampwork.settings import INTEGER_PRECISIONS, NATIVE, Settings

_NO_PARAMETERS = Parameters([], [], {})
_RELATIONS = {"==": (1, 0, "=="), "!=": (1, 0, "!="), ">=": (1, 0, ">="), ">": (1, -1, ">=")}
_RELATIONS |= {"<=": (-1, 0, ">="), "<": (-1, -1, ">=")}
# With these, AOTAutograd would insist on putting our program in its own cache.
_WITHOUT_CACHE = ("strict_autograd_cache", "bundled_autograd_cache", "force_autograd_cache", "enable_autograd_cache")


class AheadOfTime(SerializableCallable):
    """Runs a saved file of ours, whose arguments are the graph's inputs, weights included.

    The caller may have filtered out every guard, so each call is checked against `signature`. A call that needs
    gradients compiles Dynamo's graph instead, when it first comes.
    """

    def __init__(self, signature: SavedVersion, file: bytes | None, graph: bytes | None, settings: Settings) -> None:
        self._signature, self._file, self._graph, self._settings = signature, file, graph, settings
        self._loaded = None if file is None else _load(file)
        self._compiled: Callable[..., Any] | None = None

    @classmethod
    def serialize_compile_artifacts(cls, fn: Any) -> bytes:
        return pickle.dumps(
            (encode_version(fn._signature), fn._file, fn._graph, fn._settings)
        )  # PyTorch's file is a pickle anyway

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Any:
        signature: VersionEntry
        signature, *rest = pickle.loads(data)
        return cls(decode_version(signature, {}), *rest)

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        needs_gradients = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
        if self._loaded is not None and not needs_gradients:
            try:
                return self._loaded(*inputs)
            except MissError:
                pass  # a wrong shape is reported below, and overlapping inputs are PyTorch's to run
            except BadValue:
                if self._graph is None:
                    raise
        self._check(inputs)
        self._compiled = self._compiled or self._compile()
        return self._compiled(*inputs)

    def _check(self, inputs: tuple[Any, ...]) -> None:
        match, given = Match(self._signature), by_name(_NO_PARAMETERS, inputs, {})
        if match.accepts(_NO_PARAMETERS, given):
            shapes = {value: tuple(tensor.shape) for value, tensor in match.tensors.items()}
            if solve(self._signature, shapes, match.numbers) is not None:
                return
        raise WrongInputs(f"The function was compiled for {describe(self._signature)}, not {describe_call(given)}.")

    def _compile(self) -> Callable[..., Any]:
        from lampwork.building.request import Request
        from lampwork.dispatch.compiled import CompiledFunction

        if self._graph is None:
            raise ArtifactError("This call needs the graph, which PyTorch couldn't serialise. Call it under no_grad().")
        module = GraphModuleSerializableCallable.deserialize_compile_artifacts(self._graph).graph_module
        return CompiledFunction(module.forward, Request(self._settings))


class WrongInputs(MissError, RuntimeError):
    """Of the type that PyTorch raises when its own guards fail."""


def compile_ahead(
    module: torch.fx.GraphModule, example_inputs: Sequence[Any], settings: Settings, record: records.Version
) -> AheadOfTime:
    from lampwork.dynamo import bridge

    fakes = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    config: Any = torch._functorch.config
    # The weights come with each call, and may be others, so none is frozen.
    settings = replace(settings, freeze=False) if settings.precision not in INTEGER_PRECISIONS else settings
    with config.patch({name: False for name in _WITHOUT_CACHE if hasattr(config, name)}), torch.no_grad():
        bridge.compile_dynamo_graph(module, example_inputs, settings, record, True, for_inference=True)
    signature = _signature(fakes)
    with _torch.without_dispatch_modes():
        file = _file(module, signature, settings, record)
    graph = _serialised(module)
    if file is None and graph is None:
        raise ArtifactError("The function can't be compiled ahead of time: PyTorch can't serialise its graph.")
    return AheadOfTime(signature, file, graph, settings)


def _signature(fakes: Sequence[Any]) -> SavedVersion:
    """A version with no steps, which takes what Dynamo's guards would have let through."""
    arguments: list[tuple[int | str, Pattern]] = []
    values: list[TensorType] = []
    conditions, known, sizes = Conditions(), set(), []
    for position, spec in enumerate(map(specs.spec_of_value, fakes)):
        if isinstance(spec, TensorSpec):
            shape, strides = (tuple(map(number_of, part)) for part in (spec.shape, spec.strides))
            arguments.append((position, ["tensor", len(values)]))
            values.append(TensorType(dtype_name(spec.dtype), shape, strides, str(spec.device)))
            sizes += [(size, len(values) - 1, dim) for dim, size in enumerate(spec.shape) if isinstance(size, Symbol)]
        elif isinstance(spec, Symbol) and spec not in known:
            arguments.append((position, ["int", spec.name]))
            known.add(spec)
        elif spec is not None and not isinstance(spec, tuple):
            arguments.append((position, ["int", f"given{position}"]))
            conditions.list.append(Require(Arithmetic("+", (Named(f"given{position}"), number_of(-spec))), "=="))
        else:
            raise ArtifactError(f"A function that takes a {type(fakes[position]).__name__} can't be saved by Lampwork.")
    for size, value, dim in sizes:
        if size not in known:
            conditions.list.insert(0, ReadSize(size.name, value, dim))
            known.add(size)
    if known:
        _add_size_guards(conditions, known, torch._guards.detect_fake_mode(fakes).shape_env)  # type: ignore[union-attr]
    program = Program(tuple(inputs_of(arguments)), tuple(values), {}, tuple(conditions.list), (), Constant(None), ())
    return SavedVersion(arguments, conditions.symbols, program, [], [], [], {})


def _add_size_guards(conditions: Conditions, known: set[Symbol], shapes: Any) -> None:
    def formula(expression: Any) -> Index:
        try:
            found = specs._formula(shapes.replace(expression), shapes)
        except specs._Inexpressible:
            found = None
        if found is None or not known.issuperset(symbols([found])):
            raise ArtifactError(f"The function relies on {expression}, which Lampwork can't check in a saved program.")
        return found

    ours = {symbol: specs._symbol(symbol, shapes) for symbol in shapes.var_to_range if symbol.is_integer}
    for symbol, bounds in shapes.var_to_range.items():
        if ours.get(symbol) in known:
            limits = [int(n) if _is_finite(n) else None for n in (bounds.lower, bounds.upper)]
            conditions.limit(ours[symbol].name, *limits)
    pending = [guard.expr for guard in shapes.guards]
    while pending:
        if type(guard := pending.pop()).__name__ == "And":
            pending += guard.args
        elif any(ours.get(symbol) in known for symbol in shapes.replace(guard).free_symbols):
            if getattr(guard, "rel_op", None) not in _RELATIONS:
                raise ArtifactError(f"The function relies on {guard}, which Lampwork can't check in a saved program.")
            sign, slack, relation = _RELATIONS[guard.rel_op]
            conditions.require(sign * (formula(guard.lhs) - formula(guard.rhs)) + slack, relation)


def _is_finite(bound: Any) -> bool:
    return bool(bound.is_Integer) and abs(int(bound)) < 1 << 62


def _file(module: Any, signature: SavedVersion, settings: Settings, record: records.Version) -> bytes | None:
    """None unless the program is all that AOTAutograd would run, with the same inputs and outputs as Dynamo's graph."""
    if len(record.built) != 1 or settings.engine != NATIVE or settings.dryrun or settings.freeze:
        return None
    program, builder = record.built[0].program, FileBuilder("aot_compile", _NO_PARAMETERS, None)
    steps = PortableEmitter(builder, program, set(signature.symbols))
    counts = [len(graph.find_nodes(op="output")[0].args[0]) for graph in (module.graph, program.graph.graph)]
    if len(steps.placeholders) != len(signature.arguments) or counts[0] != counts[1]:
        return None
    for position, (kind, _) in signature.arguments:
        if kind == "tensor":
            steps.argument(int(position))
    try:
        saved = steps.program(signature.program.inputs, signature.program.conditions, steps.emit())
        builder.versions.append(signature._replace(program=saved))
        contents = builder.contents(parse_targets(None, settings.cpu_target), weights=True)
    except (ArtifactError, NotConstant):
        return None
    with tempfile.TemporaryFile() as file:
        container.write_to(file, *contents)
        file.seek(0)
        return file.read()


def _load(data: bytes) -> LoadedModel:
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        return LoadedModel(container.Container(file, "the compiled function"), None, None, rebuild=False)


def _serialised(module: torch.fx.GraphModule) -> bytes | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return GraphModuleSerializableCallable.serialize_compile_artifacts(GraphModuleSerializableCallable(module))
    except Exception:  # it holds something that can't be pickled
        return None
