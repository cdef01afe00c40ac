"""The kernel's two inner steps as vector instructions, which LLVM does not find in loops so short."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rank0util.atoms.graphs.records import LANES

_INT = ir.IntType(32)
_DOUBLES, _PLACES = ir.VectorType(ir.DoubleType(), LANES), ir.VectorType(_INT, LANES)


def _vector_at(context: Any, builder: Any, kind: Any, array: Any, indices: list[Any], vector: Any) -> Any:
    """A pointer to the vector that starts at `array[indices]`."""
    indices = [context.get_constant(types.intp, index) if type(index) is int else index for index in indices]
    view = context.make_array(kind)(context, builder, array)
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, kind, view, indices), vector.as_pointer()
    )


def _spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(number.type, LANES), None), number, _INT(0))
    return builder.shuffle_vector(first, first, ir.Constant(_PLACES, None))


@intrinsic
def lanes_within(typing: Any, coordinates: Any, place: Any, centre: Any, limits: Any) -> Any:
    """Of the points from `place` on: a mask of those whose squared distance is below each of two `limits`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        d2 = ir.Constant(_DOUBLES, [-0.0] * LANES)
        for axis, coordinate in enumerate(cgutils.unpack_tuple(builder, arguments[2])):
            row = _vector_at(context, builder, coordinates, arguments[0], [axis, arguments[1]], _DOUBLES)
            difference = builder.fsub(builder.load(row, align=8), _spread(builder, coordinate))
            d2 = builder.fadd(
                d2, builder.fmul(difference, difference, flags=["contract"]), flags=["contract"]
            )
        masks = [
            builder.bitcast(builder.fcmp_ordered("<", d2, _spread(builder, limit)), ir.IntType(LANES))
            for limit in cgutils.unpack_tuple(builder, arguments[3])
        ]
        return context.make_tuple(
            builder, signature.return_type, [builder.zext(mask, ir.IntType(64)) for mask in masks]
        )

    return types.UniTuple(types.int64, 2)(coordinates, types.int64, centre, limits), lower


@intrinsic
def append_places(typing: Any, near: Any, count: Any, place: Any, mask: Any, set_bits: Any) -> Any:
    """Write from `near[count]` the places of the lanes in `mask`, and return the new count."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row = _vector_at(context, builder, set_bits, arguments[4], [arguments[3], 0], _PLACES)
        places = builder.add(builder.load(row, align=4), _spread(builder, builder.trunc(arguments[2], _INT)))
        builder.store(
            places, _vector_at(context, builder, near, arguments[0], [arguments[1]], _PLACES), align=4
        )
        return builder.add(arguments[1], builder.ctpop(arguments[3]))

    return types.int64(near, types.int64, types.int64, types.int64, set_bits), lower
