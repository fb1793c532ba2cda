"""Prints a kernel as Python. The text determines the machine code, so it is also what the cache is keyed on."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.ir.index import Axis
from lampwork.ir.loops import (
    Apply,
    Buffer,
    Constant,
    Core,
    Depthwise,
    Element,
    Expr,
    Factor,
    Guard,
    Home,
    IndexValue,
    IntegerProduct,
    Kernel,
    Lookup,
    Loops,
    Product,
    Statement,
    Streaming,
    Winograd,
)


def format_kernel(kernel: Kernel, name: str = "kernel") -> str:
    parameters = [f"{_name(buffer)}: {_type(buffer)}" for buffer in kernel.arguments]
    parameters += [f"{size}: AtLeast[{size.least}]" for size in kernel.sizes]
    lines = [f"def {name}({', '.join(parameters)}):"]
    lines += [f"    {_name(buffer)} = scratch({_type(buffer)})" for buffer in kernel.scratch if not kernel.core]
    if kernel.partials:
        lines.append(f"    divide_inner_loops(pieces={kernel.pieces}, partials={_name(kernel.partials)})")
    if kernel.siblings > 1:
        lines.append(f"    share_right_operand(products={kernel.siblings})")
    if kernel.tile:
        lines.append(f"    use({kernel.tile})")
    if kernel.routine:
        lines.append(f"    call({kernel.routine.name!r}, {', '.join(map(str, kernel.routine.numbers))})")
    body = _core(kernel.core) if kernel.core else []
    for stage in kernel.stages:
        body += _nest(stage.loops, [_statement(statement) for statement in stage.statements])
    return "\n".join(lines + ["    " + line for line in _nest(kernel.outer, body)]) + "\n"


def _nest(loops: Loops, body: list[str]) -> list[str]:
    for axis in reversed(loops.axes):
        vector = loops.width > 1 and axis == loops.axes[-1]
        steps = f"vectors({axis.extent}, width={loops.width})" if vector else f"range({axis.extent})"
        body = [f"for {axis} in {steps}:", *["    " + line for line in body]]
    return body


def _core(core: Core) -> list[str]:
    assert core.blocking is not None
    if isinstance(core, Product):
        block = core.blocking
        arguments = [
            f"left={_factor(core.left)}",
            f"right={_over(core.depth, core.right)}",
            f"stream_along='{block.along}', panels={block.panels}"
            if isinstance(block, Streaming)
            else f"depth={block.depth}, panels={block.panels}, rows={block.rows}, band={block.band}, "
            f"flip={block.flipped is not None}, prefetch_right={block.streams_right}, "
            f"{'pack_singly=True, ' * block.packs_singly}"
            f"prefetch_results={block.prefetches_results}",
        ]
    elif isinstance(core, IntegerProduct):
        arguments = [
            f"activations={_over([core.tap, core.block, core.word], core.activations)}",
            f"weights={format_expr(core.weights)}, scales={core.scales and format_expr(core.scales)}",
            f"bits={core.bits}, thin={core.is_thin}, vectors={core.blocking.vectors}, "
            f"flip={core.blocking.flipped is not None}",
        ]
    elif isinstance(core, Winograd):
        arguments = [
            f"weight={_factor(core.weight)}",
            f"image={_over([core.channel, core.row, core.column], core.image)}",
            f"channels_last={core.channels_last}, channels={core.blocking.channels}, "
            f"panels={core.blocking.panels}, rows={core.blocking.rows}",
        ]
    elif isinstance(core, Depthwise):
        arguments = [
            f"weight={_over(core.taps, core.weight)}",
            f"image={_over([core.taps[0], core.row, core.column], core.image)}",
            f"stride={core.stride}, dilation={core.dilation}, rows={core.blocking.rows}, "
            f"prefetch={core.blocking.prefetches}",
        ]
        if made := core.expansion:
            arguments[:0] = [
                f"expand_by={_factor(made.weight)}",
                f"expand={_over([made.weight.depth, made.pixels], made.source)}",
                f"activation={format_expr(made.activation)}, size={made.size}, padding={made.padding}",
            ]
    else:
        arguments = [
            f"query={_over([core.key.depth], core.query)}",
            f"key={_factor(core.key)}",
            f"value={_factor(core.value)}",
            f"bias={core.bias and _over([core.key.rows], core.bias)}",
            f"op={core.op}",
            f"keys={core.blocking.keys}, skips_hidden={core.blocking.skips_hidden}, batch={core.blocking.batch}",
        ]
    function = {
        Product: "tiled_product",
        IntegerProduct: "integer_product",
        Winograd: "winograd",
        Depthwise: "depthwise",
    }.get(type(core), "attention")
    return [f"result = {function}(", *[f"    {argument}," for argument in arguments], ")"]


def _factor(factor: Factor) -> str:
    text = _over([factor.depth], factor.value)
    return f"copied({text}, along='{factor.copy_along}')" if factor.copy else text


def _over(axes: Sequence[Axis], expr: Expr) -> str:
    return f"[{format_expr(expr)} {' '.join(f'for {axis} in range({axis.extent})' for axis in axes)}]"


def _statement(statement: Statement) -> str:
    target, value = format_expr(statement.target), format_expr(statement.value)
    if statement.kind == "assign":
        return f"{target} = {value}"
    if statement.kind == "quantise":
        return f"quantise({target}, {value})"
    return f"{statement.kind}({target}, {statement.combiner}, {value})"


def format_expr(expr: Expr) -> str:
    match expr:
        case Element(buffer, subscripts):
            at = "" if buffer.home is Home.REGISTER else f"[{', '.join(map(str, subscripts))}]"
            return _name(buffer) + at
        case Apply(name, operands, dtype):
            function = dtype if name == "cast" else name + "_" if name in ("and", "or", "not") else name
            return f"{function}({', '.join(map(format_expr, operands))})"
        case Constant(value, dtype):
            return f"{dtype}({value!r})"
        case IndexValue(index):
            return f"index({index})"
        case Guard(conditions, inside, outside):
            test = " and ".join(f"{condition} >= 0" for condition in conditions)
            return f"({format_expr(inside)} if {test} else {format_expr(outside)})"
        case Lookup(axis, position, body):
            return f"(lambda {axis}: {format_expr(body)})(clamp({format_expr(position)}, {axis.extent}))"
    return "result"


def _name(buffer: Buffer) -> str:
    return {Home.REGISTER: "r", Home.SCRATCH: "row"}.get(buffer.home, "b") + str(buffer.position)


def _type(buffer: Buffer) -> str:
    return f"{buffer.dtype}[{', '.join(map(str, buffer.shape))}]"
