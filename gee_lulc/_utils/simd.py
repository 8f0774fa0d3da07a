"""Numba intrinsics that operate on 64 lanes at once. LLVM lowers them to the host CPU's vector instructions.

Numba invalidates a cached kernel only when the kernel's file changes. After a change here, delete the `__pycache__`
directories.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types

intrinsic: Any = extending.intrinsic  # its type annotations include the first parameter, which callers omit
LANES = 64
COPY_LANES = 8


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.bitcast(builder.gep(data, [start]), vector.as_pointer())


def _broadcast_scalar(builder: Any, value: Any) -> Any:
    vector = ir.Constant(ir.VectorType(value.type, LANES), None)
    first_lane = builder.insert_element(vector, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, vector, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


@intrinsic
def compare_less_equal(_: Any, block: Any, start: Any, threshold: Any) -> Any:
    """Return a 64-bit mask whose bit `i` is set if `block[start + i] <= threshold`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.load(_get_vector_pointer(context, builder, block, *arguments[:2]), align=1)
        compare = builder.fcmp_ordered if isinstance(block.dtype, types.Float) else builder.icmp_unsigned
        return builder.bitcast(compare("<=", values, _broadcast_scalar(builder, arguments[2])), ir.IntType(LANES))

    return types.uint64(block, types.uint64, block.dtype), generate_code


@intrinsic
def add_masked_lanes(_: Any, totals: Any, start: Any, lane_mask: Any, increment: Any) -> Any:
    """Add `increment` to each lane of `totals[start:start + 64]` whose bit is set in `lane_mask`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_vector_pointer(context, builder, totals, *arguments[:2])
        previous = builder.load(pointer, align=1)
        is_selected = builder.bitcast(arguments[2], ir.VectorType(ir.IntType(1), LANES))
        add = builder.fadd if isinstance(totals.dtype, types.Float) else builder.add
        builder.store(
            builder.select(is_selected, add(previous, _broadcast_scalar(builder, arguments[3])), previous),
            pointer,
            align=1,
        )

    return types.void(totals, types.uint64, types.uint64, totals.dtype), generate_code


@intrinsic
def copy_lanes(_: Any, block: Any, start: Any, address: Any) -> Any:
    """Copy `COPY_LANES` consecutive values from the memory `address` to `block[start:]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer_type = ir.VectorType(context.get_data_type(block.dtype), COPY_LANES).as_pointer()
        target = builder.bitcast(_get_vector_pointer(context, builder, block, *arguments[:2]), pointer_type)
        builder.store(builder.load(builder.inttoptr(arguments[2], pointer_type), align=1), target, align=1)

    return types.void(block, types.int64, types.int64), generate_code


@intrinsic
def sort_lane_pairs(_: Any, block: Any, low_start: Any, high_start: Any) -> Any:
    """Compare and swap 64 pairs of unsigned values in `block`: minima go to `low_start`, maxima to `high_start`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [_get_vector_pointer(context, builder, block, arguments[0], start) for start in arguments[1:]]
        first, second = (builder.load(pointer, align=1) for pointer in pointers)
        is_ordered = builder.icmp_unsigned("<", first, second)
        builder.store(builder.select(is_ordered, first, second), pointers[0], align=1)
        builder.store(builder.select(is_ordered, second, first), pointers[1], align=1)

    return types.void(block, types.uint64, types.uint64), generate_code
