"""Makes a failing program smaller while it fails in the same way."""

import re
from dataclasses import replace

from fuzz.program import NAMESPACE, Input, make_inputs


def eager_values(program):
    """Every named value, at each set of sizes."""
    scopes = []
    for sizes in range(len(program.inputs[0].shapes)):
        scope = NAMESPACE | dict(zip([x.name for x in program.inputs], make_inputs(program, sizes, 0)[0]))
        for statement in program.statements:
            scope[statement.target] = eval(statement.expression, scope)
        scopes.append(scope)
    return scopes


def without(program, statement, substitute):
    """With another value in the place of a statement's."""

    def renamed(text):
        return re.sub(rf"\b{statement.target}\b", substitute, text)

    statements = [replace(s, expression=renamed(s.expression)) for s in program.statements if s is not statement]
    return replace(program, statements=tuple(statements), outputs=tuple(map(renamed, program.outputs)))


def simpler_programs(program):
    scopes = eager_values(program)
    for count, statement in enumerate(program.statements[:-1], 1):
        yield replace(program, statements=program.statements[:count], outputs=(statement.target,))
    for output in program.outputs if len(program.outputs) > 1 else ():
        yield replace(program, outputs=tuple(other for other in program.outputs if other != output))
    for statement in reversed(program.statements):
        shapes = tuple(tuple(scope[statement.target].shape) for scope in scopes)
        dtype = str(scopes[0][statement.target].dtype).removeprefix("torch.")
        fresh = Input(f"x{1000 + int(statement.target[1:])}", dtype, shapes, "special")
        yield without(replace(program, inputs=(*program.inputs, fresh)), statement, fresh.name)
        yield from (without(program, statement, operand) for operand in statement.operands[:2])
    for sizes in range(len(scopes)) if len(scopes) > 1 else ():
        inputs = tuple(replace(x, shapes=x.shapes[sizes : sizes + 1]) for x in program.inputs)
        yield from (replace(program, inputs=inputs, options=program.options | {"dynamic": d}) for d in (False, True))
    yield replace(program, threads=1)
    yield replace(program, options={"dynamic": program.options["dynamic"]})
    for x in program.inputs:
        for plain in (replace(x, order=None, step=1, gap=0), replace(x, values="normal")):
            yield replace(program, inputs=tuple(plain if other is x else other for other in program.inputs))


def is_valid(program):
    try:
        eager_values(program)
    except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
        return False
    return bool(program.statements)


def shrink(program, outcome, attempt, most_attempts=150):
    seen = {str(program)}
    while len(seen) < most_attempts:
        for candidate in (simpler.pruned() for simpler in simpler_programs(program)):
            if str(candidate) in seen or len(seen) >= most_attempts or not is_valid(candidate):
                continue
            seen.add(str(candidate))
            if (result := attempt(candidate)).kind == outcome.kind:
                program, outcome = candidate, result
                break
        else:
            break
    return program, outcome
