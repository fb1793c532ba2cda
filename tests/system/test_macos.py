"""What can be checked without a Mac: the code that is built for one, and products through a BLAS."""

import ctypes
import ctypes.util
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import lampwork
from agreeing import agrees, normal, only_version
from artifact.saving import assert_agrees, saved
from lampwork.backends.cpu import backend, library_choice
from lampwork.backends.cpu.saving import objects_in
from lampwork.codegen.cpu import llvm
from lampwork.codegen.cpu.functions import emit_support
from lampwork.codegen.cpu.protocol import MEMBER
from lampwork.codegen.cpu.target import host_target, target_named
from lampwork.runtime import elf
from lampwork.system import system

IN_LIBSYSTEM = re.compile(r"pthread_\w+|sched_yield|clock_gettime|mem(cpy|set|move)|[a-z0-9]+f?")


def test_a_file_for_a_mac_links_and_also_runs_here(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 4))
    loaded = lampwork.load(saved(tmp_path, model, (torch.randn(64, 256),), targets=["neon-accelerate"]))
    objects = objects_in(loaded._container.section, "neon-accelerate")
    merged = elf.merge(code.code for name, code in objects.items() if "openmp" not in name)
    assert {name for _, _, name, _ in merged.relocations if not IN_LIBSYSTEM.fullmatch(name)} == {"cblas_sgemm"}
    assert_agrees(loaded, model, torch.randn(64, 256))


def test_arm_code_leaves_x18_alone_and_keeps_a_frame():
    target = target_named("neon")
    text = llvm.assembly(emit_support(MEMBER, target).finish(), target)  # which is short of registers
    assert not re.search(r"\b[xw]18\b", text) and re.search(r"(mov|add)\s+x29, sp", text)


MATRIX = ctypes.c_void_p, ctypes.c_int


@ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 6, ctypes.c_float, *MATRIX, *MATRIX, ctypes.c_float, *MATRIX)
def sgemm(order, left_way, right_way, m, n, k, alpha, left, lda, right, ldb, beta, result, ldc):
    def matrix(address, rows, columns, leading, way=111):
        if way == 112:
            return matrix(address, columns, rows, leading).T
        assert (order, way, alpha, beta) == (101, 111, 1, 0) and leading >= columns
        memory = (ctypes.c_float * ((rows - 1) * leading + columns)).from_address(address)
        return np.ndarray((rows, columns), np.float32, memory, 0, (4 * leading, 4))

    matrix(result, m, n, ldc)[:] = matrix(left, m, k, lda, left_way) @ matrix(right, k, n, ldb, right_way)


@pytest.fixture
def with_blas(monkeypatch):
    """The system's own if it has one, or else a stand-in."""
    if sys.platform == "win32":
        pytest.skip("thunks pass no more than six integers")
    if name := ctypes.util.find_library("blas"):
        monkeypatch.setattr(system, "blas_library", name)
    else:
        find, address = system.library_function, ctypes.cast(sgemm, ctypes.c_void_p).value
        monkeypatch.setattr(system, "library_function", lambda name: address if name == "cblas_sgemm" else find(name))
    monkeypatch.setattr(backend, "target_for", lambda level: replace(host_target(), has_blas=True))


def test_large_products_go_to_the_library(with_blas):
    def function(x, weight, tall):
        y = torch.nn.functional.linear(x, weight).relu()
        return y @ weight[:, 8:], (tall[::2, ::2].t() @ y).t().contiguous(), y @ y.t()[:, :3], weight @ weight

    version = only_version(agrees(function, normal((200, 256), (256, 256), (400, 200))))
    [block] = version.built[0].program.blocks
    [part] = version.built[0].program.partition().blocks
    assert sum(view.launch.kernel.routine is not None for view in block.inspect(part.graph).kernels) == 4


def test_the_measurement_is_made_once(with_blas, empty_cache, monkeypatch):
    own, other = host_target(), replace(host_target(), has_blas=True)
    assert all(seconds > 0 for seconds in library_choice._seconds([own, other]))
    for seconds in ([3.0, 1.0], [1.0, 3.0]):
        monkeypatch.setattr(library_choice, "_seconds", lambda targets, seconds=seconds: seconds)
        assert library_choice.faster_of.__wrapped__(own, other) is other
