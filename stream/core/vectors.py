"""Single instructions that numba does not offer, for kernels that run once for each short document.

A loop over a dozen tokens spends most of its time on the checks and remainders that the compiler puts round
vector code. These steps write `VECTOR` values at once, to contiguous arrays, and check no bounds. Each is a
plain function that says what it does, with a function above it that writes its machine code.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import intp, void
from numba.extending import intrinsic

from ...shards.arrays import Array, Ints

VECTOR = 8
_Function = TypeVar("_Function", bound=Callable[..., Any])
_WORD = ir.IntType(32)


def _compiled_as(code: Callable[..., Any]) -> Callable[[_Function], _Function]:
    return lambda plain: plain if numba.config.DISABLE_JIT else intrinsic(code)


def _vector_at(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    """A pointer to the vector that starts at an index of an array, whose numba type is `kind`."""
    assert kind.layout == "C"
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(first, ir.VectorType(context.get_data_type(kind.dtype), VECTOR).as_pointer())


def _copy_code(_: Any, source: Any, at: Any, target: Any, to: Any) -> Any:
    def write(context: Any, builder: Any, _: Any, given: Any) -> None:
        values = builder.load(_vector_at(context, builder, source, *given[:2]), align=1)
        address = _vector_at(context, builder, target, *given[2:])
        if source.dtype != target.dtype:
            assert not source.dtype.signed
            values = builder.zext(values, ir.VectorType(context.get_data_type(target.dtype), VECTOR))
        builder.store(values, address, align=1)

    return void(source, intp, target, intp), write


@_compiled_as(_copy_code)
def copy_vector(source: Array, at: int, target: Array, to: int) -> None:
    """Copy `VECTOR` values. `target` has the type of `source`, or a wider one if `source` is unsigned."""
    target[to : to + VECTOR] = source[at : at + VECTOR]


def _count_code(_: Any, target: Any, to: Any, first: Any) -> Any:
    def write(context: Any, builder: Any, _: Any, given: Any) -> None:
        steps = ir.Constant(ir.VectorType(ir.IntType(64), VECTOR), list(range(VECTOR)))
        lowest = ir.Constant(ir.VectorType(_WORD, VECTOR), None)
        firsts = builder.shuffle_vector(builder.insert_element(steps, given[2], _WORD(0)), steps, lowest)
        builder.store(builder.add(firsts, steps), _vector_at(context, builder, target, *given[:2]), align=1)

    return void(target, intp, numba.int64), write


@_compiled_as(_count_code)
def count_vector(target: Ints, to: int, first: int) -> None:
    """Write `VECTOR` consecutive numbers, starting with `first`."""
    target[to : to + VECTOR] = np.arange(first, first + VECTOR)


def _prefetch_code(_: Any, values: Any, at: Any) -> Any:
    def write(context: Any, builder: Any, _: Any, given: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _WORD, _WORD, _WORD])
        address = builder.bitcast(_vector_at(context, builder, values, *given), pointer)
        # The three numbers say: for reading, into every level of the cache, as data.
        arguments = [address, _WORD(0), _WORD(3), _WORD(1)]
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind), arguments)

    return void(values, intp), write


@_compiled_as(_prefetch_code)
def prefetch(values: Array, at: int) -> None:
    """Start to bring a value into the CPU's cache. That changes nothing, so any index is safe."""


def _lowest_code(_: Any, bits: Any) -> Any:
    def write(context: Any, builder: Any, _: Any, given: Any) -> Any:
        return builder.cttz(given[0], ir.IntType(1)(0))

    return numba.int64(numba.int64), write


@_compiled_as(_lowest_code)
def lowest_bit(bits: int) -> int:
    """The number of the lowest bit that is set."""
    return (int(bits) & -int(bits)).bit_length() - 1
