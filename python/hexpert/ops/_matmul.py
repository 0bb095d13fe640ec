"""Weights in GGUF's formats: multiplying by them, and decoding them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import _structs as c
from .._operator import dtype_name, operator
from .._plan import Plan, Result
from .._settings import choose
from .._view import Array, ArrayT, Fields, Late, View, float_named, optional, view

ACTIVATIONS = {"silu": 1, "gelu_tanh": 2, "clamped_silu": 3, "sigmoid": 4, "capped_silu": 5}
GPU_ALIGNMENT = 16


class Weights(NamedTuple):
    """A matrix, or one for each expert. Float weights without a bias may be passed bare."""

    data: Array
    """[rows, columns] or [experts, rows, columns]. As uint8, a row is the bytes of its blocks."""
    type: int | None = None
    """The format of uint8 data: a hexpert.Type, or its number in GGUF."""
    bias: Array | None = None
    """float32, [rows] or [experts, rows]."""


def unpacked(weights: Weights | Array | None) -> tuple[Any, ...]:
    return weights if isinstance(weights, Weights) else (weights, None, None)


def weights_fields(
    plan: Plan,
    weights: Weights,
    experts: tuple[int | str, ...],
    rows: int | str,
    columns: int,
    type_name: str | None = None,
) -> Fields:
    """As an hx_weights. `experts` is empty for a single matrix."""
    data = view(weights.data)
    shape = data.expect((*experts, rows, "columns"))
    kind, found = data.row_format(weights.type, type_name or f"{data.name}.type")
    if found != columns:
        raise data.refuse(f"has rows of {found} values in {kind.name}; they must have {columns}")
    if 0 in shape:
        raise data.refuse(f"has shape {list(shape)}, so it holds no weights")
    expert_stride = data.outer_step(2)
    if plan.on_gpu:
        data.alignment = GPU_ALIGNMENT
        if experts and data.step(0) == data.packed_size(2):
            expert_stride = 0
        elif expert_stride % GPU_ALIGNMENT != 0:
            raise data.refuse(f"must have its experts a multiple of {GPU_ALIGNMENT} bytes apart")
    return {
        "data": data.address,
        "type": kind,
        "rows": shape[-2],
        "expert_stride": expert_stride,
        "bias": optional(weights.bias, "float32", shape[:-1]),
    }


def scale_addresses(scales: Iterable[Array | None], experts: tuple[int, ...]) -> list[Late | None]:
    """`experts` is empty for a single matrix."""
    return [optional(scale, "float32", experts, experts or (1,)) for scale in scales]


@operator()
def _matmul(
    plan: Plan,
    x: View,
    weights: Weights,
    expert_ids: View | None,
    slot_weights: View | None,
    up: Weights | None,
    activation: str,
    dtype: str | None,
    scale: View | None,
    up_scale: View | None,
) -> None:
    data = view(weights.data)
    if expert_ids is None:
        x.expect(("tokens", "columns"), ("batch", "tokens", "columns"))
        data.expect(("rows", "columns"))
        slots = x.shape[:-1]
    else:
        data.expect(("experts", "rows", "columns"))
        slots = expert_ids.expect(("tokens", "top_k"))
    experts, rows, columns = data.shape[:-2], data.shape[-2], x.shape[-1] if x.shape else 0
    dtype = float_named("dtype", dtype) if dtype else float_named("x", x.dtype)
    (output,) = plan.returns(Result((*(slots[:1] if slot_weights else slots), rows), dtype))

    if expert_ids is not None:
        x.expect((slots[0], "columns"), (*slots, "columns"))
    elif slot_weights is not None:
        raise slot_weights.refuse("needs expert_ids")
    if up_scale is not None and up is None:
        raise up_scale.refuse("needs up")
    parts = [weights] if up is None else [weights, up]
    plan.call(
        "hx_matmul",
        c.hx_matmul_args,
        weights=[weights_fields(plan, part, experts, rows, columns) for part in parts],
        activation=up and choose("activation", activation, ACTIVATIONS),
        columns=columns,
        experts=experts[0] if experts else 1,
        tokens=slots[0] if expert_ids else math.prod(slots),
        input=x.matrix(),
        input_per_slot=expert_ids and len(x.shape) == 3,
        expert_ids=optional(expert_ids, "int32", slots),
        top_k=expert_ids and slots[1],
        slot_weights=optional(slot_weights, "float32", slots),
        output=output.matrix(),
        weight_scales=scale_addresses((scale, up_scale), experts),
    )


def matmul(
    x: ArrayT,
    weights: Weights | Array,
    expert_ids: Array | None = None,
    slot_weights: Array | None = None,
    *,
    up: Weights | Array | None = None,
    activation: str = "silu",
    dtype: object = None,
    scale: Array | None = None,
    up_scale: Array | None = None,
) -> ArrayT:
    """Multiplies rows by the transposed weights, and adds the bias.

    Args:
        x: [tokens, columns]. Also [batch, tokens, columns] without experts, and
            [tokens, top_k, columns] with them, which gives each slot its own row.
        weights: [rows, columns], or with `expert_ids` [experts, rows, columns].
        expert_ids: [tokens, top_k], for a result of [tokens, top_k, rows]. A slot whose id names no
            expert gives 0.
        slot_weights: float32 [tokens, top_k], to sum each token's slots into [tokens, rows].
        up: Shaped like `weights`, which become its gate: activation(weights @ x) * (up @ x).
        activation: "silu", "gelu_tanh", "sigmoid", gpt-oss's "clamped_silu", or Inkling's
            "capped_silu".
        dtype: The result's, if not that of `x`.
        scale: float32 [1] or [experts]: multiplies the weights, as NVFP4 and F8_E4M3 need.
        up_scale: The same for `up`.
    """
    result: ArrayT = _matmul(
        x,
        *unpacked(weights),
        expert_ids,
        slot_weights,
        *unpacked(up),
        activation,
        dtype_name(dtype),
        scale,
        up_scale,
    )
    return result


@operator()
def _dequantize(plan: Plan, weights: Weights, row_ids: View | None, dtype: str) -> None:
    data = view(weights.data)
    if row_ids is None:
        data.expect(("rows", "columns"), ("experts", "rows", "columns"))
    else:
        data.expect(("rows", "columns"))
    shape = data.shape[:-1] if row_ids is None else row_ids.shape
    columns = data.row_values(weights.type, "weights.type")
    (output,) = plan.returns(Result((*shape, columns), float_named("dtype", dtype)))

    if weights.bias is not None:
        raise ValueError("weights.bias can't be dequantized; leave it out")
    data.packed_size(len(data.shape))
    table = weights_fields(plan, weights, data.shape[:-2], "rows", columns)
    plan.call(
        "hx_gather",
        c.hx_gather_args,
        table={**table, "rows": math.prod(data.shape[:-1]), "expert_stride": 0},
        columns=columns,
        row_ids=optional(row_ids, "int32", shape),
        count=math.prod(shape),
        output=output.matrix(),
    )


def dequantize(weights: Weights, row_ids: Array | None = None, *, dtype: object = "float32") -> Any:
    """Decodes all of the weights, or the rows that `row_ids` names, as an embedding does.

    `row_ids` may have any shape. An id that names no row gives zeros.
    """
    return _dequantize(*unpacked(weights), row_ids, dtype_name(dtype))
