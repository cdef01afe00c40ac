"""Sixteen float32 values that numba keeps in vector registers.

numba has no vector type, and LLVM does not vectorise a loop as short and irregular as the kernel's. These
few operations state the vectors outright. LLVM maps them to whatever the CPU has: AVX-512, AVX2 or NEON.
A mask is an integer with one bit a lane.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from rank0util.atoms.neighbors.records import LANES

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_BITS = ir.VectorType(ir.IntType(1), LANES)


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
        return builder.load(_pointer(context, builder, array, args[0], _FLOATS), align=4, typ=_FLOATS)

    return _Lanes()(array), emit


@intrinsic
def squared_distances(typing: Any, centres: Any, point: Any) -> Any:
    """From (x, y, z) lanes of centres to one float32 (x, y, z) point."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = None
        for axis in range(3):
            lanes, value = (builder.extract_value(arg, axis) for arg in args)
            step = builder.fsub(lanes, _spread(builder, value))
            square = builder.fmul(step, step, flags=["contract"])
            total = square if total is None else builder.fadd(total, square, flags=["contract"])
        return total

    return _Lanes()(centres, point), emit


@intrinsic
def below(typing: Any, lanes: Any, limit: Any) -> Any:
    """The mask of the lanes that are less than `limit`: other lanes, or one number."""
    scalar = not isinstance(limit, _Lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        less = builder.fcmp_ordered("<", args[0], _spread(builder, args[1]) if scalar else args[1])
        return builder.zext(builder.bitcast(less, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(lanes, types.float32 if scalar else limit), emit


@intrinsic
def increment(typing: Any, array: Any, mask: Any) -> Any:
    """Add one to each of the first `LANES` values of an int32 array whose bit is set in `mask`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(context, builder, array, args[0], _INTEGERS)
        ones = builder.zext(builder.bitcast(builder.trunc(args[1], ir.IntType(LANES)), _BITS), _INTEGERS)
        builder.store(builder.add(builder.load(pointer, align=4, typ=_INTEGERS), ones), pointer, align=4)
        return context.get_dummy_value()

    return types.none(array, types.int64), emit


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, vector_type: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(data, vector_type.as_pointer())


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(_FLOATS, None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(_INTEGERS, None))
