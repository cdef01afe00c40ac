"""Sixteen float32 values that numba keeps in vector registers.

numba has no vector type, and LLVM does not vectorise a loop as short and irregular as the kernel's. These
few operations state the vectors outright. LLVM maps them to whatever the CPU has: AVX-512, AVX2 or NEON.
A lane says yes or no by its sign bit, since without AVX-512 a mask of 16 bits is dear to make.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from rank0util.atoms.neighbors.records import LANES

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="rank0util.Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


@intrinsic
def load(typing: Any, array: Any) -> Any:
    """The first `LANES` values of a float32 array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, array, args[0], _FLOATS), align=4)

    return _Lanes()(array), emit


@intrinsic
def excess(typing: Any, centres: Any, point: Any) -> Any:
    """The squared distance, less one, from (x, y, z) lanes of centres to one float32 (x, y, z) point."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = ir.Constant(_FLOATS, -1.0)
        for axis in range(3):
            lanes, value = (builder.extract_value(arg, axis) for arg in args)
            step = builder.fsub(lanes, _spread(builder, value))
            total = builder.fadd(total, builder.fmul(step, step, flags=["contract"]), flags=["contract"])
        return total

    return _Lanes()(centres, point), emit


@intrinsic
def near_zero_or_below(typing: Any, lanes: Any, band: Any, limits: Any) -> Any:
    """Negative in the lanes that are within the number `band` of zero, or less than their `limits`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = builder.and_(builder.bitcast(args[0], _INTEGERS), ir.Constant(_INTEGERS, 2**31 - 1))
        near = builder.sub(size, builder.bitcast(_spread(builder, args[1]), _INTEGERS))
        below = builder.bitcast(builder.fsub(args[0], args[2]), _INTEGERS)
        return builder.bitcast(builder.or_(near, below), _FLOATS)

    return _Lanes()(lanes, types.float32, limits), emit


@intrinsic
def negatives(typing: Any, lanes: Any) -> Any:
    """An integer with a bit for each negative lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _sign_bits(builder, builder.bitcast(args[0], _INTEGERS))

    return types.int64(lanes), emit


@intrinsic
def any_negative(typing: Any, lanes: Any) -> Any:
    """Non-zero if `negatives` is, and quicker."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits, half = builder.bitcast(args[0], _INTEGERS), ir.VectorType(ir.IntType(32), LANES // 2)
        low, high = (
            builder.shuffle_vector(bits, bits, ir.Constant(half, list(range(start, start + half.count))))
            for start in (0, half.count)
        )
        return _sign_bits(builder, builder.or_(low, high))

    return types.int64(lanes), emit


@intrinsic
def count_negatives(typing: Any, array: Any, lanes: Any) -> Any:
    """Add one to each of the first `LANES` values of an int32 array whose lane is negative."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(context, builder, array, args[0], _INTEGERS)
        ones = builder.lshr(builder.bitcast(args[1], _INTEGERS), ir.Constant(_INTEGERS, 31))
        builder.store(builder.add(builder.load(pointer, align=4), ones), pointer, align=4)
        return context.get_dummy_value()

    return types.none(array, lanes), emit


def _sign_bits(builder: Any, integers: Any) -> Any:
    signs = builder.icmp_signed("<", integers, ir.Constant(integers.type, None))
    return builder.zext(builder.bitcast(signs, ir.IntType(integers.type.count)), ir.IntType(64))


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, vector_type: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(data, vector_type.as_pointer())


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(_FLOATS, None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(_INTEGERS, None))
