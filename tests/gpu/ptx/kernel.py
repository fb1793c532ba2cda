"""Runs the PTX from which a cubin was assembled, by translating it to C."""

import ctypes
import re
import struct
import subprocess
import tempfile
from pathlib import Path

from gpu.ptx.instructions import Instruction

ON_DEVICE = 1 << 55  # as in machine.h
_HEADER = re.compile(r"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*(\w+)\s*\(([^)]*)\)[^{;]*\{")
_TABLE = re.compile(r"^\.(?:global|const) .*\.b8 (\w+)\[\d+\] = (\{[^}]*\})", re.M)
_STATEMENT = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_SPECIAL = {"%tid.x": "t->id", "%ctaid.x": "block", "%laneid": "(t->id % 32)", "global_smem": "0ul"}


def _source_in(cubin):
    """The assembler keeps it for debuggers."""

    def read(layout, at):
        return struct.unpack(layout, ctypes.string_at(cubin + at, struct.calcsize(layout)))

    (table,), (entry_size, count, names_at) = read("Q", 0x28), read("HHH", 0x3A)
    sections = [read("IIQQQQ", table + number * entry_size) for number in range(count)]
    for name, *_, start, size in sections:
        if b"ptx_txt" in ctypes.string_at(cubin + sections[names_at][4] + name):
            return ctypes.string_at(cubin + start, size).replace(b"\0", b"\n").decode()
    raise ValueError("the cubin has no PTX")


class Kernel:
    def __init__(self, cubin):
        """`cubin` is an address."""
        ptx = _source_in(cubin)
        translation = _Translation(ptx)
        self.name, self.parameters = translation.entry
        self.threads = int(re.search(r"\.reqntid (\d+)", ptx)[1])
        with tempfile.TemporaryDirectory() as folder:
            command = ["cc", "-xc", "-", "-w", "-shared", "-fPIC", "-lm", f"-I{Path(__file__).parent}"]
            subprocess.run([*command, "-o", f"{folder}/kernel.so"], input=translation.text, text=True, check=True)
            self._launch = ctypes.PyDLL(f"{folder}/kernel.so").launch  # with the GIL held, as its state is static

    def launch(self, blocks, shared_bytes, arguments):
        """Gives CUDA's number for the error, or 0."""
        sizes = map(ctypes.c_uint64, (blocks, self.threads, shared_bytes))
        return self._launch(*sizes, (ctypes.c_uint64 * len(arguments))(*arguments))


class _Translation:
    """No function is recursive, so each variable has a fixed place in its thread."""

    def __init__(self, ptx):
        ptx = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx, flags=re.M)
        self._registers, self._words, self._function = 1, 1, None
        self._names = _SPECIAL | {name: f"((u64){name} | ON_DEVICE)" for name, _ in _TABLE.findall(ptx)}
        self._scoped, self._signatures = {}, {}
        headers = list(_HEADER.finditer(ptx))
        for header in headers:
            declared = [text for text in f"{header[1] or ''},{header[3]}".split(",") if text.strip()]
            self._function = header[2]
            self._signatures[header[2]] = [self._declare(text) for text in declared]
        functions = [self._translate(header, ptx) for header in sorted(headers, key=lambda h: ".entry" in h[0])]
        lines = [f"#define REGISTERS {self._registers}", f"#define WORDS {self._words}", '#include "machine.h"']
        lines += ["#define CARRY t->registers[0]"]
        lines += [f"static _Alignas(16) char {name}[] = {data};" for name, data in _TABLE.findall(ptx)]
        self.text = "\n".join(lines + functions)

    def _declare(self, text):
        """Memory of the thread's own. Gives its address and size."""
        name, count = re.search(r"(\w+)(?:\[(\d+)\])?\s*$", text).groups()
        place = self._scoped[self._function, name] = f"(u64)(t->memory + {self._words})"
        self._words += int(count or 8) // 8 + 1
        return place, int(count or 8)

    def _translate(self, header, ptx):
        self._function, lines = header[2], []
        if ".entry" in header[0]:
            places = self._signatures[header[2]]
            self.entry = header[2], len(places)
            lines += ["if (t->resume) goto *t->resume;"]
            lines += [f"*(u64*){place} = arguments[{at}];" for at, (place, _) in enumerate(places)]
        depth, position = 1, header.end()
        while depth:
            found = _STATEMENT.match(ptx, position)
            position, (brace, label, statement) = found.end(), found.groups()
            depth += {"{": 1, "}": -1}.get(brace, 0)
            if label or statement:
                lines.append(f"{label}:;" if label else self._statement(" ".join(statement.split())))
        return "\n".join([f"static int {'run' if '.entry' in header[0] else header[2]}(Thread* t) {{", *lines, "}"])

    def _statement(self, text):
        if text.startswith((".param", ".local")):
            self._declare(text)
        if text.startswith("."):
            return ""
        negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+) )?([\w.:]+) ?(.*)", text).groups()
        operands = [operand.strip() for operand in _OPERAND.findall(rest)]
        is_call = opcode.startswith("call")
        body = self._call(*operands) if is_call else Instruction(opcode, [*map(self._operand, operands)]).to_c()
        return f"if ({negated}({self._operand(guard)} & 1)) {{ {body} }}" if guard else body

    def _call(self, result, function, arguments):
        outside = [self._operand(name) for name in re.findall(r"\w+", result + arguments)]
        (answer, (returned, size)), *passed = zip(outside, self._signatures[function], strict=True)
        copies = "".join(f"__builtin_memcpy({inner}, {outer}, {count});" for outer, (inner, count) in passed)
        return f"{copies} {function}(t); __builtin_memcpy({answer}, {returned}, {size});"

    def _operand(self, text):
        if text[0] == "{" or "|" in text:
            return [self._operand(part) for part in re.findall(r"[^{},|\s]+", text)]
        if text[0] == "[" or "+" in text:
            return f"({' + '.join(self._operand(part.strip()) for part in text.strip('[]').split('+'))})"
        if re.fullmatch(r"0[fd][0-9A-F]+", text):
            return f"0x{text[2:]}ul"
        if re.match(r"-?\d", text):
            return f"{int(text.rstrip('U'), 0) % (1 << 64)}ul"
        if text[0] == "$" or text in self._names:
            return self._names.get(text, text)
        assert "." not in text, f"{text} is a special register"
        if (self._function, text) not in self._scoped:
            self._scoped[self._function, text] = f"t->registers[{self._registers}]"
            self._registers += 1
        return self._scoped[self._function, text]
