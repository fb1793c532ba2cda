"""Merges groups of statements into kernels.

Two groups merge when one, the guest, can be rewritten over the axes of the other, the host, so that whatever passes
between them is read at the same point of the outer loops as it is written. That one rule gives pointwise chains,
the epilogues of matrix products, and softmax and normalisation as single kernels. The host is the group with less
freedom: a register-tiled one, then one that reduces, and otherwise the producer.
"""

from __future__ import annotations

from lampwork.ir.index import Axis, Index, Symbol, Variable, estimate, product, variables
from lampwork.ir.loops import Buffer, Element, IntegerProduct, Statement, elements_in, substituting
from lampwork.schedule.coordinates import (
    always_in_range,
    covering_axes,
    ordinal,
    place_in_row,
    point_touching,
    stored_axes,
)
from lampwork.schedule.dependencies import Dependencies
from lampwork.schedule.groups import Group, volume
from lampwork.schedule.integers import as_epilogue, quantises

# LLVM's time grows faster than a kernel's length, and a long one runs out of registers anyway.
_MOST_STATEMENTS = 32


def fuse(groups: list[Group]) -> Dependencies:
    """Takes groups in an order in which they can run."""
    dependencies = Dependencies()
    writer = dependencies.writer

    def latest_and_largest(buffer: Buffer) -> tuple[int, int]:
        return -dependencies.place[writer[buffer]], -estimate(product(buffer.shape))

    for group in groups:
        dependencies.add(group)
        inputs = dict.fromkeys(element.buffer for element in group.loaded() if element.buffer in writer)
        for buffer in sorted(inputs, key=latest_and_largest):
            producer = writer[buffer]
            merged = None if producer is group else _merge(producer, group, buffer)
            if merged and dependencies.adjacent(producer, group):
                dependencies.merge(producer, group, merged)
                group = merged
    return dependencies


def _rigidity(group: Group) -> int:
    return 2 if group.core else int(group.has_rows)


def _merge(producer: Group, consumer: Group, buffer: Buffer) -> Group | None:
    """The two groups as one, lined up by the consumer's first read of the buffer."""
    is_epilogue = isinstance(producer.core, IntegerProduct) and consumer.core is None and quantises(consumer.statements)
    if producer.sealed or consumer.sealed or (_rigidity(producer) + _rigidity(consumer) > 2 and not is_epilogue):
        return None
    if len(producer.statements) + len(consumer.statements) > _MOST_STATEMENTS:
        return None
    writers = {statement.stored.buffer: statement for statement in producer.statements}
    if consumer.core and any(e.buffer in writers for x in consumer.core.operands for e in elements_in(x)):
        return None
    if not consumer.after.isdisjoint(writers) or (producer.updates and _touches(consumer, producer.updates)):
        return None
    writer = writers[buffer]
    reader, read = next((s, element) for s in consumer.statements for element in s.loaded if element.buffer is buffer)

    if _rigidity(producer) >= _rigidity(consumer):
        host, before = producer, producer.statements
        after = (
            as_epilogue(consumer, read, producer, writer)
            if is_epilogue
            else _push(consumer, reader, read, producer, writer)
        )
    else:
        host, after = consumer, consumer.statements
        before = _pull(producer, writer, consumer, reader, read) or []
    if not before or not after:
        return None

    writers = {statement.stored.buffer: statement for statement in before}
    for statement in after:
        for element in statement.loaded:
            if element.buffer in writers and place_in_row(element, writers[element.buffer], host.outer) is None:
                return None
    origins = list(dict.fromkeys(producer.origins + consumer.origins))
    merged = Group(host.outer, before + after, host.core, origins)
    merged.updates, merged.after = producer.updates | consumer.updates, producer.after | consumer.after
    if consumer.updates and _touches(producer, consumer.updates) and not updates_safely(merged, consumer.updates):
        return None
    return merged


def _touches(group: Group, buffers: frozenset[Buffer]) -> bool:
    return not buffers.isdisjoint([*group.written(), *[element.buffer for element in group.loaded()]])


def updates_safely(group: Group, buffers: frozenset[Buffer]) -> bool:
    """Whether each point of the group's loops reads of these buffers only what it alone then writes."""
    stores = [statement.stored for statement in group.statements if statement.stored.buffer in buffers]
    places = {element.buffer: ordinal(element) for element in stores}
    if len(stores) > len(places) or group.has_rows:
        return False
    if group.core and any(e.buffer in buffers for x in group.core.operands for e in elements_in(x)):
        return False
    return all(ordinal(element) == places[element.buffer] for element in group.loaded() if element.buffer in buffers)


def _push(guest: Group, reader: Statement, read: Element, host: Group, writer: Statement) -> list[Statement] | None:
    """A consumer's statements over its producer's axes."""
    nest = covering_axes(read, guest.outer + reader.inner)
    if nest is None:
        return None
    point = point_touching(nest, read, writer.stored)
    broadcast = tuple([axis for axis in guest.outer if axis not in nest])
    if guest.has_rows:
        if broadcast or volume(guest.outer) != volume(host.outer):
            return None
        values: dict[Variable, Index] = {axis: point[axis] for axis in guest.outer}
        used = {variable for value in values.values() for variable in variables(value)}
        if any(not isinstance(variable, Symbol) and variable not in host.outer for variable in used):
            return None
        return [statement.rewritten(substituting(values)) for statement in guest.statements]

    inner = stored_axes(writer)
    if broadcast:
        # A row's statistic, spread over a row of the same length. Other broadcasts would only lose parallelism.
        lengths = [volume(statement.inner) for statement in host.statements if statement.kind == "reduce"]
        if inner or volume(broadcast) not in lengths:
            return None
        inner = tuple([Axis(f"j{number}", axis.extent) for number, axis in enumerate(broadcast)])
        point.update(zip(broadcast, inner))
    return [statement.rewritten(substituting(point), inner) for statement in guest.statements]


def _pull(guest: Group, writer: Statement, host: Group, reader: Statement, read: Element) -> list[Statement] | None:
    """A pointwise producer's statements over its consumer's axes."""
    guest_nest = covering_axes(writer.stored, guest.outer)
    host_nest = covering_axes(read, host.outer + reader.inner)
    if guest_nest is None or host_nest is None:
        return None
    for inner in ((), reader.inner):
        if set(host_nest) == {*host.outer, *inner}:
            change = substituting(point_touching(guest_nest, writer.stored, always_in_range(read, reader)))
            return [statement.rewritten(change, inner) for statement in guest.statements]
    return None
