"""LLVM code that converts between the types of tensors and the floats of traced kernels."""

import torch
from llvmlite import ir

_FLOATS = {
    torch.float16: ir.HalfType(),
    torch.float32: ir.FloatType(),
    torch.float64: ir.DoubleType(),
}


def element_type(dtype: torch.dtype) -> ir.Type:
    """LLVM's integers have no sign, and stand in for bool and bfloat16."""
    return _FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize)


def widen(
    builder: ir.IRBuilder, values: ir.Value, dtype: torch.dtype, real: torch.dtype
) -> ir.Value:
    """A vector of `dtype` as one of `real`."""
    if dtype == torch.bfloat16:
        bits = builder.zext(values, _like(values, torch.int32))
        values = builder.bitcast(builder.shl(bits, _all(bits, 16)), _like(values, torch.float32))
    elif not dtype.is_floating_point:
        return (builder.sitofp if dtype.is_signed else builder.uitofp)(values, _like(values, real))
    return _resized(builder, values, real)


def narrow(builder: ir.IRBuilder, values: ir.Value, dtype: torch.dtype) -> ir.Value:
    """A vector of floats as one of `dtype`. Floats round to even; integers truncate and wrap."""
    if dtype.is_floating_point:
        if dtype.itemsize < 4:
            values = _resized(builder, values, torch.float32)
        if dtype == torch.bfloat16:
            return _to_bfloat16(builder, values)
        return _resized(builder, values, dtype)
    is_single = values.type.element == _FLOATS[torch.float32] and dtype.itemsize < 4
    whole = builder.fptosi(values, _like(values, torch.int32 if is_single else torch.int64))
    if dtype == torch.uint64:
        is_huge = builder.fcmp_ordered(">=", values, _all(values, 2.0**63))
        whole = builder.select(is_huge, builder.fptoui(values, whole.type), whole)
    return builder.trunc(whole, _like(values, dtype))


def _to_bfloat16(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    bits = builder.bitcast(values, _like(values, torch.int32))
    is_odd = builder.and_(builder.lshr(bits, _all(bits, 16)), _all(bits, 1))
    rounded = builder.lshr(
        builder.add(builder.add(bits, _all(bits, 0x7FFF)), is_odd), _all(bits, 16)
    )
    is_nan = builder.fcmp_unordered("uno", values, values)
    upper = builder.select(is_nan, _all(bits, 0x7FC0), rounded)
    return builder.trunc(upper, _like(values, torch.bfloat16))


def _resized(builder: ir.IRBuilder, values: ir.Value, dtype: torch.dtype) -> ir.Value:
    widths = list(_FLOATS.values())
    grows = widths.index(_FLOATS[dtype]) > widths.index(values.type.element)
    return (builder.fpext if grows else builder.fptrunc)(values, _like(values, dtype))


def _like(values: ir.Value, dtype: torch.dtype) -> ir.Type:
    return ir.VectorType(element_type(dtype), values.type.count)


def _all(values: ir.Value, number: float) -> ir.Value:
    return values.type([number] * values.type.count)
