from lampwork.codegen.cpu.builder import Builder
from lampwork.codegen.cpu.target import host_target
from lampwork.codegen.cpu.values import F32, I64, POINTER


def test_a_branch_that_hoists_keeps_the_loads_that_its_condition_protects():
    b = Builder(host_target(), "function", [POINTER, I64])
    data, size = b.parameters
    with b.loop(100) as i, b.when(i < size, hoists=True):
        protected, invariant = (b.load(place, F32, constant=True) for place in (b.offset(data, F32, i), data))
    assert (protected.depth, invariant.depth) == (2, 0)
