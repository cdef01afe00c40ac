"""Sixteen 32-bit values that numba keeps in vector registers.

numba has no vector type, and LLVM does not vectorise loops as short and irregular as the kernel's. These few
operations state the vectors outright. LLVM maps them to whatever the CPU has: AVX-512, AVX2 or NEON. Each
operation decides whether the bits are integers or float32, and a number stands for itself in every lane.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from rank0util.atoms.neighbors.records import LANES

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_Operation = Callable[..., Any]


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="rank0util.Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _INTEGERS)


def _operation(reads: Any, result: Any = None) -> Callable[[_Operation], _Operation]:
    """Let the kernel call `emit` without its builder. Arrays arrive as pointers, and the rest as `reads`."""

    def define(emit: _Operation) -> _Operation:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True)
            value = emit(builder, *(_operand(context, builder, kind, each, reads) for kind, each in pairs))
            if result is None:
                return builder.bitcast(value, _INTEGERS)
            return context.get_dummy_value() if result is types.none else value

        def typed(typing: Any, *operands: Any) -> Any:
            return (result or _Lanes())(types.StarArgTuple.from_types(operands)), lower

        operation: _Operation = intrinsic(typed)
        return operation

    return define


def _operand(context: Any, builder: Any, kind: Any, value: Any, reads: Any) -> Any:
    if isinstance(kind, types.Array):
        return builder.bitcast(context.make_array(kind)(context, builder, value).data, reads.as_pointer())
    if isinstance(kind, types.Number):
        number = context.cast(
            builder, value, kind, types.float32 if kind in types.real_domain else types.uint32
        )
        first = builder.insert_element(
            ir.Constant(ir.VectorType(number.type, LANES), None), number, ir.IntType(32)(0)
        )
        value = builder.shuffle_vector(first, first, ir.Constant(_INTEGERS, None))
    return builder.bitcast(value, reads)


@_operation(_INTEGERS)
def spread(builder: Any, number: Any) -> Any:
    return number


@_operation(_INTEGERS)
def load(builder: Any, array: Any, place: Any = None) -> Any:
    return builder.load(_at(builder, array, place), align=4)


@_operation(_INTEGERS, types.none)
def store(builder: Any, array: Any, lanes: Any, place: Any = None) -> None:
    builder.store(lanes, _at(builder, array, place), align=4)


def _at(builder: Any, array: Any, place: Any) -> Any:
    if place is None:
        return array
    index = builder.zext(builder.extract_element(place, ir.IntType(32)(0)), ir.IntType(64))
    return builder.bitcast(
        builder.gep(builder.bitcast(array, ir.IntType(32).as_pointer()), [index]), array.type
    )


@_operation(_INTEGERS)
def wrapped_difference(builder: Any, one: Any, other: Any) -> Any:
    """The difference of two fixed-point fractions as a float. Overflow makes it that of the nearest image."""
    return builder.sitofp(builder.sub(one, other), _FLOATS)


@_operation(_FLOATS)
def add(builder: Any, one: Any, other: Any) -> Any:
    return builder.fadd(one, other)


@_operation(_FLOATS)
def multiply(builder: Any, one: Any, other: Any) -> Any:
    return builder.fmul(one, other)


@_operation(_FLOATS)
def multiply_add(builder: Any, one: Any, other: Any, addend: Any) -> Any:
    return builder.fadd(builder.fmul(one, other, flags=["contract"]), addend, flags=["contract"])


@_operation(_INTEGERS)
def add_integers(builder: Any, one: Any, other: Any) -> Any:
    return builder.add(one, other)


@_operation(_INTEGERS)
def count_negatives(builder: Any, counts: Any, floats: Any) -> Any:
    return builder.add(counts, builder.lshr(floats, ir.Constant(_INTEGERS, 31)))


@_operation(_INTEGERS)
def where_equal(builder: Any, one: Any, other: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.icmp_unsigned("==", one, other), then, otherwise)


@_operation(_INTEGERS)
def where_below(builder: Any, one: Any, other: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.icmp_unsigned("<", one, other), then, otherwise)


@_operation(_INTEGERS, types.uint32)
def lowest_lane(builder: Any, integers: Any) -> Any:
    return _reduced(builder, "umin", integers)


@_operation(_INTEGERS, types.uint32)
def highest_lane(builder: Any, integers: Any) -> Any:
    return _reduced(builder, "umax", integers)


@_operation(_INTEGERS, types.uint32)
def sum_of_lanes(builder: Any, integers: Any) -> Any:
    return _reduced(builder, "add", integers)


def _reduced(builder: Any, how: str, lanes: Any) -> Any:
    signature = ir.FunctionType(ir.IntType(32), [_INTEGERS])
    reduce = cgutils.get_or_insert_function(
        builder.module, signature, f"llvm.vector.reduce.{how}.v{LANES}i32"
    )
    return builder.call(reduce, [lanes])


# Negative floats are ordered by their bits, so the rest are single integer instructions. Where no float is
# negative, the result is not negative either.


@_operation(_INTEGERS)
def most_negative(builder: Any, one: Any, other: Any) -> Any:
    return builder.select(builder.icmp_unsigned(">", one, other), one, other)


@_operation(_INTEGERS)
def least_negative(builder: Any, one: Any, other: Any) -> Any:
    return builder.select(builder.icmp_signed("<", one, other), one, other)


@_operation(_INTEGERS, types.float32)
def most_negative_lane(builder: Any, floats: Any) -> Any:
    return builder.bitcast(_reduced(builder, "umax", floats), ir.FloatType())


@_operation(_INTEGERS, types.uint16)
def negative_above(builder: Any, floats: Any, limit: Any) -> Any:
    """A bit for each lane that lies between the negative `limit` and zero."""
    return builder.bitcast(builder.icmp_signed("<", floats, limit), ir.IntType(LANES))
