"""PTX instructions as C statements, for those that Triton and libdevice use. Approximate ones are exact here."""

import itertools
import re

_TYPE = re.compile(r"([bsuf]\d+|bf16|pred)(x2)?")
_SPACES = {"global": "in_global", "shared": "in_shared", "shared::cta": "in_shared"}
_ROUNDINGS = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_ON_ANY_TYPE = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}", "div": "{0} / {1}"}
_ON_FLOATS = _ON_ANY_TYPE | {
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "abs": "__builtin_fabs{f}({0})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "min": "least({0}, {1})",
    "max": "-least(-{0}, -{1})",
    "rcp": "1 / {0}",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "ex2": "__builtin_exp2({0})",
    "lg2": "__builtin_log2({0})",
    **{name: f"__builtin_{name}({{0}})" for name in ("sqrt", "sin", "cos", "tanh")},
}
_ON_INTEGERS = _ON_ANY_TYPE | {
    "div": "{1} ? (s128){0} / {1} : -1",
    "rem": "{1} ? (s128){0} % {1} : -1",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "popc": "__builtin_popcountl({0})",
    "clz": "{0} ? __builtin_clzl({0}) - 64 + {width} : {width}",
    "prmt": "permuted({1} << 32 | {0}, {2})",
}
_labels = itertools.count()


def _width(kind):
    return 1 if kind == "pred" else int(re.search(r"\d+", kind)[0]) * (1 + kind.endswith("x2"))


def _is_float(kind):
    return "f" in kind


def _get(kind, bits):
    if _is_float(kind):
        return f"get_{kind}({bits})"
    spare = 64 - _width(kind)
    return f"(({'s64' if kind[0] == 's' else 'u64'})((u64)({bits}) << {spare}) >> {spare})"


def _put(kind, value):
    return f"put_{kind}({value})" if _is_float(kind) else _get(kind, value)


def _pause(state):
    label = f"resume{next(_labels)}"
    return f"t->resume = &&{label}; return {state}; {label}:;"


def _exchange(offered, then):
    return f"t->offered = {offered}; {_pause('AT_EXCHANGE')} {then} {_pause('AT_EXCHANGE')}"


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


class Instruction:
    """Operands are C expressions of raw bits, or lists of them."""

    def __init__(self, opcode, operands):
        self.name, *self.flags = opcode.split(".")
        self.kinds = [flag for flag in self.flags if _TYPE.fullmatch(flag)]
        self.kind, self.operands = self.kinds[-1] if self.kinds else None, operands

    def to_c(self):
        is_generic = self.name in _ON_FLOATS | _ON_INTEGERS and not hasattr(self, f"_{self.name}")
        text = (self._arithmetic if is_generic else getattr(self, f"_{self.name}"))(*self.operands)
        if mode := self._among(_ROUNDINGS):
            return f"fesetround({mode}); {text} fesetround(FE_TONEAREST);"
        return text

    def _among(self, table, default=None):
        return next((table[flag] for flag in self.flags if flag in table), default)

    def _operand(self, kind, bits):
        return f"flushed({_get(kind, bits)})" if "ftz" in self.flags and kind == "f32" else _get(kind, bits)

    def _result(self, kind, value):
        value = f"saturated({value})" if "sat" in self.flags and _is_float(kind) else value
        return _put(kind, f"flushed({value})" if "ftz" in self.flags and kind == "f32" else value)

    def _arithmetic(self, target, *sources):
        def lane(kind, shift):
            values = [self._operand(kind, f"({source} >> {shift})") for source in sources]
            template = (_ON_FLOATS if _is_float(kind) else _ON_INTEGERS)[self.name]
            if "NaN" in self.flags:
                template = "{0} != {0} || {1} != {1} ? {0} + {1} : " + template
            return self._result(kind, template.format(*values, f="f" * (kind == "f32"), width=_width(kind)))

        if self.kind.endswith("x2"):
            return f"{target} = {lane(self.kind[:-2], 0)} & 0xFFFF | {lane(self.kind[:-2], 16)} << 16;"
        return f"{target} = {lane(self.kind, 0)};"

    def _mul(self, target, a, b, addend="0"):
        if _is_float(self.kind):
            return self._arithmetic(target, a, b)
        product = f"(u128){_get(self.kind, a)} * {_get(self.kind, b)}"
        if "wide" in self.flags:
            return f"{target} = {product} + {addend};"
        return self._add(target, f"({product} >> {_width(self.kind) * ('hi' in self.flags)})", addend)

    def _add(self, target, a, b):
        if _is_float(self.kind) or self.kind.endswith("x2"):
            return self._arithmetic(target, a, b)
        width, sign = _width(self.kind), "-" if self.name.startswith("sub") else "+"
        terms = [_get(f"u{width}", a), _get(f"u{width}", b), *["CARRY"] * self.name.endswith("c")]
        total = f"(u128){f' {sign} '.join(terms)}"
        carry = f"CARRY = total >> {width} & 1;" if "cc" in self.flags else ""
        return f"{{ u128 total = {total}; {target} = total; {carry} }}"

    _mad = _madc = _mul
    _addc = _sub = _subc = _add

    def _shl(self, target, x, count):
        return f"{target} = (unsigned){count} < 64 ? {x} << (unsigned){count} : 0;"

    def _shr(self, target, x, count):
        return f"{target} = (s128){_get(self.kind, x)} >> ((unsigned){count} < 64 ? (unsigned){count} : 64);"

    def _shf(self, target, low, high, count):
        count = f"({count} & 31)" if "wrap" in self.flags else f"((unsigned){count} < 32 ? (unsigned){count} : 32)"
        pair = f"({high} << 32 | (unsigned){low})"
        return f"{target} = {pair} << {count} >> 32;" if "l" in self.flags else f"{target} = {pair} >> {count};"

    def _bfe(self, target, x, at, length):
        return f"{target} = field({x}, {at} & 255, {length} & 255, {_width(self.kind)}, {int(self.kind[0] == 's')});"

    def _bfi(self, target, new, old, at, length):
        mask = f"(((1ul << ({length} & 255)) - 1) << ({at} & 255))"
        return f"{target} = {old} & ~{mask} | {new} << ({at} & 255) & {mask};"

    def _selp(self, target, a, b, condition):
        return f"{target} = {condition} & 1 ? {a} : {b};"

    def _setp(self, targets, a, b):
        relation, kind = _UNSIGNED.get(self.flags[0], self.flags[0]), self.kind.removesuffix("x2")
        statements = ""
        for at, target in enumerate(_listed(targets)):
            x, y = (self._operand(kind, f"({bits} >> {16 * at})") for bits in (a, b))
            is_nan = f"({x} != {x} || {y} != {y})"
            test = {"nan": is_nan, "num": f"!{is_nan}"}.get(relation)
            nan_part = f"{is_nan} ||" if relation.endswith("u") else f"!{is_nan} &&"
            statements += f"{target} = {test or f'{nan_part} {x} {_RELATIONS[relation[:2]]} {y}'};"
        return statements

    def _cvt(self, target, *sources):
        new, old = self.kinds
        values = [self._operand(old, source) for source in sources]
        if whole := self._among(_TO_WHOLE):
            values = [f"__builtin_{whole}({value})" for value in values]
        if not _is_float(new) and (_is_float(old) or "sat" in self.flags):
            limit = f"((s128)1 << {_width(new) - (new[0] == 's')})"
            values = [f"clamped({values[0]}, {f'-{limit}' if new[0] == 's' else 0}, {limit} - 1)"]
        parts = [self._result(new.removesuffix("x2"), value) for value in values]
        return f"{target} = {' << 16 | '.join(parts)};"

    def _mov(self, target, source):
        given, taken = (_width(self.kind) // len(_listed(side)) for side in (source, target))
        whole = " | ".join(f"{_get(f'u{given}', part)} << {given * at}" for at, part in enumerate(_listed(source)))
        parts = "".join(f"{part} = whole >> {taken * at};" for at, part in enumerate(_listed(target)))
        return f"{{ u64 whole = {whole}; {parts} }}"

    _cvta = _mov

    def _access(self, address, registers, template):
        size = _width(self.kind) // 8
        place = f"{self._among(_SPACES, 'in_thread')}({address}, {size * len(_listed(registers))})"
        body = "".join(
            template.format(
                register=register,
                load=f"bits = 0; __builtin_memcpy(&bits, place + {at * size}, {size});",
                store=f"__builtin_memcpy(place + {at * size}, &bits, {size});",
            )
            for at, register in enumerate(_listed(registers))
        )
        return f"{{ char* place = {place}; u64 bits; {body} }}"

    def _ld(self, targets, address):
        extended = _get(self.kind, "bits") if self.kind[0] == "s" else "bits"
        return self._access(address, targets, f"{{load}} {{register}} = {extended};")

    def _st(self, address, sources):
        return self._access(address, sources, "bits = {register}; {store}")

    def _red(self, address, sources):
        combiner = self._among({name: name for name in ("add", "min", "max")})
        # An atomic sum of float32 flushes subnormal numbers.
        combining = Instruction(f"{combiner}.ftz.{self.kind}", ["bits", "bits", "{register}"])
        return self._access(address, sources, f"{{load}} {combining._arithmetic(*combining.operands)} {{store}}")

    def _atom(self, targets, address, sources):
        return self._ld(targets, address) + self._red(address, sources)

    def _bar(self, *operands):
        return _pause("AT_EXCHANGE" if "warp" in self.flags else "AT_BARRIER")

    def _shfl(self, target, value, offset, bounds, members):
        lane, segment = "(s64)(t->id % 32)", f"(s64)({bounds} >> 8 & 31)"
        first, offset = f"({lane} & {segment})", f"(s64)({offset} & 31)"
        ways = {"up": "-", "down": "+", "bfly": "^"}
        other = f"({lane} {way} {offset})" if (way := self._among(ways)) else f"({first} | {offset} & ~{segment})"
        within = f"{other} {'>=' if way == '-' else '<='} ({first} | (s64)({bounds} & 31) & ~{segment})"
        return _exchange(value, f"{target} = t->warp[{within} ? {other} : {lane}].offered;")

    def _redux(self, target, value, members):
        step = Instruction(f"{self.flags[1]}.{self.kind}", [])._arithmetic(target, target, "t->warp[at].offered")
        total = f"{target} = t->warp->offered; for (int at = 1; at < 32; at++) {step}"
        return _exchange(value, f"if ((unsigned){members} != -1u) fault = ILLEGAL_INSTRUCTION; {total}")

    def _matrices(self, address, registers, move):
        """Each of 8 threads gives the address of a row of an 8 by 8 matrix, and each of 32 holds two elements."""
        moves = ""
        for matrix, register in enumerate(registers):
            for half in range(2):
                row, column = "t->id % 32 / 4", f"(t->id % 4 * 2 + {half})"
                row, column = (column, row) if "trans" in self.flags else (row, column)
                element = f"((unsigned short*)in_shared(t->warp[{8 * matrix} + {row}].offered, 16))[{column}]"
                moves += move.format(element=element, part=f"((unsigned short*)&{register})[{half}]")
        return _exchange(address, moves)

    def _ldmatrix(self, targets, address):
        return self._matrices(address, targets, "{part} = {element};")

    def _stmatrix(self, address, sources):
        return self._matrices(address, sources, "{element} = {part};")

    def _bra(self, label):
        return f"goto {label};"

    def _ret(self):
        return "return FINISHED;"
