"""Drop-ins for vLLM's GGUF operators, as vllm-gguf-plugin has them, on CUDA and CPU tensors.

`W` holds raw GGUF bytes, and `quant_type` is GGUF's number for their format. A slot is one token's
use of one expert, and is numbered token * top_k + k."""

import math
from typing import Any

import torch

from . import _structs as c
from ._library import kernels
from ._operator import dtype_name, operator
from ._plan import Plan, Result
from ._settings import at_least
from ._torch import narrowed
from ._view import FLOATS, Fields, Late, View, alignment_of, float_named, format_named
from .ops._matmul import GPU_ALIGNMENT, Weights, weights_fields

__all__ = [
    "ggml_dequantize",
    "ggml_moe_a8",
    "ggml_moe_a8_vec",
    "ggml_moe_get_block_size",
    "ggml_mul_mat_a8",
    "ggml_mul_mat_vec_a8",
    "moe_align_block_size",
    "moe_sum",
]

_BLOCK_SIZE = 4
_MOST_EXPERTS = 8192


def _matmul_fields(
    plan: Plan, X: View, W: View, quant_type: int, row: int, experts: tuple[str, ...]
) -> Fields:
    columns = X.expect(("tokens", "columns"))[1]
    weights = weights_fields(plan, Weights(W, quant_type), experts, "row", columns, "quant_type")
    if not 1 <= row <= weights["rows"]:
        raise ValueError(f"row is {row}, but W has {weights['rows']} rows")
    if row < weights["rows"] and experts:
        weights["expert_stride"] = W.step(0)
    return {"weights": [weights | {"rows": row}], "columns": columns, "input": X.matrix()}


def _call_experts(
    plan: Plan, fields: Fields, X: View, W: View, ids: Late, top_k: int, tokens: int, output: View
) -> None:
    if not 0 <= tokens <= X.shape[0]:
        raise ValueError(f"tokens is {tokens}, but X has {X.shape[0]} rows")
    fields |= {"experts": W.shape[0], "expert_ids": ids, "top_k": top_k, "tokens": tokens}
    plan.call("hx_matmul", c.hx_matmul_args, output=output.matrix(), **fields)


@operator()
def _ggml_dequantize(plan: Plan, W: View, quant_type: int, m: int, n: int, dtype: str) -> None:
    (output,) = plan.returns(Result((m, n), float_named("dtype", dtype)))
    kind = format_named("quant_type", quant_type)
    W.expect_dtype("uint8", *[name for name, same in FLOATS.items() if same == kind])
    # As in vLLM, m and n only shape the result: W is one run of m * n values.
    values = at_least("m", m, 0) * at_least("n", n, 0)
    size, needed = W.packed_size(len(W.shape)), kernels().hx_type_bytes(kind, values)
    if not 0 <= needed <= size:
        raise W.refuse(
            f"has {size} bytes, which do not hold m * n = {values} in {kind.name} blocks"
        )
    W.alignment = GPU_ALIGNMENT if plan.on_gpu else alignment_of(kind)
    columns = math.gcd(values, 8192)
    plan.call(
        "hx_gather",
        c.hx_gather_args,
        table={"data": W.address, "type": kind, "rows": values // columns},
        columns=columns,
        count=values // columns,
        output={"data": output.address, "type": output.float_type()},
    )


def ggml_dequantize(
    W: torch.Tensor, quant_type: int, m: int, n: int, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Decodes the first m * n values of W as [m, n], in float16 unless `dtype` says otherwise."""
    result: torch.Tensor = _ggml_dequantize(W, quant_type, m, n, dtype_name(dtype) or "float16")
    return result


@operator()
def _ggml_mul_mat_a8(plan: Plan, W: View, X: View, quant_type: int, row: int) -> None:
    tokens = X.expect(("tokens", "columns"))[0]
    (output,) = plan.returns(Result((tokens, row), float_named("X", X.dtype)))
    fields = _matmul_fields(plan, X, W, quant_type, row, ())
    plan.call("hx_matmul", c.hx_matmul_args, tokens=tokens, output=output.matrix(), **fields)


def ggml_mul_mat_a8(W: torch.Tensor, X: torch.Tensor, quant_type: int, row: int) -> torch.Tensor:
    """X @ W.T as [tokens, row], in the type of X."""
    result: torch.Tensor = _ggml_mul_mat_a8(W, X, quant_type, row)
    return result


def ggml_mul_mat_vec_a8(
    W: torch.Tensor, X: torch.Tensor, quant_type: int, row: int
) -> torch.Tensor:
    """The same as `ggml_mul_mat_a8`, which picks its kernel by the number of tokens."""
    result: torch.Tensor = _ggml_mul_mat_a8(W, X, quant_type, row)
    return result


def ggml_moe_get_block_size(quant_type: int) -> int:
    """The block size for `moe_align_block_size`. Unlike vLLM's, it is not 0 for any format."""
    format_named("quant_type", quant_type)
    return _BLOCK_SIZE


def _block_size_of(sorted_token_ids: View, expert_ids: View) -> int:
    """vLLM's kernels differ in it, and don't pass it on. Only one power of two fits the lengths."""
    (capacity,), (blocks,) = sorted_token_ids.expect(("slots",)), expert_ids.expect(("blocks",))
    for size in (1 << bits for bits in range(11)):
        if -(-capacity // size) == blocks:
            return size
    raise expert_ids.refuse(
        f"has {blocks} entries, but needs one for each block of the {capacity} in sorted_token_ids"
    )


@operator()
def _ggml_moe_a8(
    plan: Plan,
    X: View,
    W: View,
    sorted_token_ids: View,
    expert_ids: View,
    num_tokens_post_padded: View,
    quant_type: int,
    row: int,
    top_k: int,
    tokens: int,
) -> None:
    (output,) = plan.returns(Result((tokens * top_k, row), float_named("X", X.dtype)))
    fields = _matmul_fields(plan, X, W, quant_type, row, ("experts",))
    ids = plan.scratch(4 * at_least("tokens", tokens, 0) * at_least("top_k", top_k, 1))
    plan.call(
        "hx_ungroup_slots",
        c.hx_slot_blocks_args,
        slots=tokens * top_k,
        expert_ids=ids,
        block_size=_block_size_of(sorted_token_ids, expert_ids),
        capacity=sorted_token_ids.shape[0],
        list=sorted_token_ids.packed("int32", ("slots",)),
        block_experts=expert_ids.packed("int32", ("blocks",)),
        length=num_tokens_post_padded.packed("int32", (1,), ()),
    )
    _call_experts(plan, fields, X, W, ids, top_k, tokens, output)


def ggml_moe_a8(
    X: torch.Tensor,
    W: torch.Tensor,
    sorted_token_ids: torch.Tensor,
    expert_ids: torch.Tensor,
    num_tokens_post_padded: torch.Tensor,
    quant_type: int,
    row: int,
    top_k: int,
    tokens: int,
) -> torch.Tensor:
    """Each slot's expert times its token, as [tokens * top_k, row] in the type of X.

    The three arrays are those of `moe_align_block_size`, ours or vLLM's, for a block size that is a
    power of two. A slot that is not listed, or whose block has the expert -1, gives 0.
    """
    result: torch.Tensor = _ggml_moe_a8(
        X, W, sorted_token_ids, expert_ids, num_tokens_post_padded, quant_type, row, top_k, tokens
    )
    return result


@operator()
def _ggml_moe_a8_vec(
    plan: Plan, X: View, W: View, topk_ids: View, top_k: int, quant_type: int, row: int, tokens: int
) -> None:
    (output,) = plan.returns(Result((tokens * top_k, row), float_named("X", X.dtype)))
    fields = _matmul_fields(plan, X, W, quant_type, row, ("experts",))
    # The down projection passes [tokens, top_k] ids with a top_k of 1, so only their count matters.
    if math.prod(topk_ids.shape) < tokens * at_least("top_k", top_k, 1):
        raise topk_ids.refuse(f"has shape {list(topk_ids.shape)}: fewer than tokens * top_k ids")
    ids = topk_ids.packed("int32", topk_ids.shape)
    _call_experts(plan, fields, X, W, ids, top_k, tokens, output)


def ggml_moe_a8_vec(
    X: torch.Tensor,
    W: torch.Tensor,
    topk_ids: torch.Tensor,
    top_k: int,
    quant_type: int,
    row: int,
    tokens: int,
) -> torch.Tensor:
    """`ggml_moe_a8` from the ids as they are. It is as quick for any number of tokens."""
    result: torch.Tensor = _ggml_moe_a8_vec(
        X, W, narrowed(topk_ids), top_k, quant_type, row, tokens
    )
    return result


@operator("Tensor[]")
def _moe_align_block_size(
    plan: Plan, topk_ids: View, block_size: int, num_experts: int, pad_sorted_ids: bool
) -> None:
    slots = math.prod(topk_ids.shape)
    capacity: Any = slots + num_experts * (at_least("block_size", block_size, 1) - 1)
    if pad_sorted_ids:
        capacity = (capacity + block_size - 1) // block_size * block_size
    capacity = torch.sym_min(capacity, slots * block_size)
    sorted_ids, expert_ids, length = plan.returns(
        Result((capacity,), "int32"),
        Result(((capacity + block_size - 1) // block_size,), "int32"),
        Result((1,), "int32"),
    )
    if not 1 <= num_experts <= _MOST_EXPERTS:
        raise ValueError(f"num_experts is {num_experts}; it must be from 1 to {_MOST_EXPERTS}")
    plan.call(
        "hx_group_slots",
        c.hx_slot_blocks_args,
        slots=slots,
        expert_ids=topk_ids.packed("int32", topk_ids.shape),
        experts=num_experts,
        block_size=block_size,
        capacity=capacity,
        list=sorted_ids.address,
        block_experts=expert_ids.address,
        length=length.address,
    )


def _mapped(ids: torch.Tensor, expert_map: torch.Tensor) -> torch.Tensor:
    inside = ids.clamp(0, len(expert_map) - 1)
    return torch.where(inside == ids, expert_map[inside], -1).to(torch.int32)


def moe_align_block_size(
    topk_ids: torch.Tensor,
    block_size: int,
    num_experts: int,
    expert_map: torch.Tensor | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Lists the slots by expert, padding each expert's to whole blocks with the number of slots.

    Gives that list, each block's expert, and the length in use. Blocks past it have the expert -1.
    Ids that name no expert are left out. With `expert_map`, blocks have local experts. Those of
    other ranks become -1, or with `ignore_invalid_experts` are left out.
    """
    topk_ids = narrowed(topk_ids)
    if expert_map is not None:
        if expert_map.shape != (num_experts,) or expert_map.device != topk_ids.device:
            raise ValueError(f"expert_map must be [{num_experts}], on {topk_ids.device}")
        if ignore_invalid_experts:
            topk_ids = _mapped(topk_ids, expert_map)
    sorted_ids, expert_ids, length = _moe_align_block_size(
        topk_ids, block_size, num_experts, pad_sorted_ids
    )
    if expert_map is not None and not ignore_invalid_experts:
        expert_ids = _mapped(expert_ids, expert_map)
    return sorted_ids, expert_ids, length


def moe_sum(input: torch.Tensor, output: torch.Tensor) -> None:
    """Sums [tokens, top_k, width] into [tokens, width], which vLLM's layer also asks of `ops`."""
    torch.sum(input, dim=1, out=output)
