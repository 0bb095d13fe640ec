"""Flash attention, and merging its partial results."""

import functools
import math
from typing import Any, Literal, overload

import numpy as np

from .. import _structs as c
from .._library import Type
from .._operator import operator
from .._plan import Plan, Result
from .._settings import unless_none
from .._view import Array, ArrayT, Fields, View, float_named, optional

MOST_KEY_SIZE, MOST_VALUE_SIZE = 576, 512


def cache_fields(
    cache: View, number: int | None, name: str, written: bool = False
) -> tuple[Fields, int]:
    """As an hx_tensor, with its head size. `number` is the format, if the cache is uint8."""
    cache.expect_dtype("float16", "bfloat16", "uint8")
    kind, size = cache.row_format(number if cache.dtype == "uint8" else None, name)
    if kind not in (Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0):
        raise ValueError(f"{name} is {kind.name}; a quantized cache must be Q8_0 or Q4_0")
    return cache.tensor(kind, written), size


def page_size_of(cache: View) -> int:
    size = cache.shape[1]
    if size < 1 or size & (size - 1):
        raise cache.refuse(f"has pages of {size} tokens; that must be a power of two")
    return size


def _mask_fields(mask: View, q: View, keys: int) -> Fields:
    mask.expect_dtype("float16")
    spread = zip(mask.shape[:-1], q.shape[:-1], strict=False)
    wanted = [1 if found == 1 else full for found, full in spread]
    mask.expect((*wanted, keys) if len(mask.shape) == len(q.shape) else (*q.shape[:-1], keys))
    return mask.tensor()


def _check_indices(call: Fields, pages: int, starts: Any, counts: Any, table: Any) -> None:
    queries = call["max_queries"] if starts is None else np.diff(starts)
    if starts is not None:
        if starts[0] != 0 or starts[-1] != call["total_queries"] or np.any(queries < 0):
            raise ValueError(f"query_starts must rise from 0 to {call['total_queries']}")
        if np.any(queries > call["max_queries"]):
            raise ValueError(f"max_queries is {call['max_queries']}, but a sequence has more")
    if counts is not None and np.any((counts < 0) | (counts > call["max_keys"])):
        raise ValueError(f"key_counts must be from 0 to {call['max_keys']}")
    if table is not None:
        ends = np.full(len(table), call["max_keys"]) if counts is None else counts
        firsts = ends - queries - call["window"] + 1 if call["window"] else np.zeros_like(ends)
        keys = np.arange(table.shape[1]) * call["page_size"]
        seen = (keys < ends[:, None]) & (keys + call["page_size"] > firsts[:, None])
        if np.any(seen & (np.reshape(queries, (-1, 1)) > 0) & ((table < 0) | (table >= pages))):
            raise ValueError(f"page_table names a page outside the {pages} of k")


@operator("Tensor[]")
def _attention(
    plan: Plan,
    q: View,
    k: View,
    v: View,
    cache_type: int | None,
    query_starts: View | None,
    key_counts: View | None,
    page_table: View | None,
    max_queries: int | None,
    max_keys: int | None,
    causal: bool,
    window: int | None,
    mask: View | None,
    scale: float | None,
    soft_cap: float | None,
    alibi_slopes: View | None,
    sinks: View | None,
    with_lse: bool,
) -> None:
    q.expect(
        ("queries", "heads", "size") if query_starts else ("batch", "queries", "heads", "size")
    )
    v.expect(("batch", "keys", "kv_heads", "size"))
    result = Result((*q.shape[:-1], v.row_values(cache_type, "cache_type")), q.dtype)
    float_named("q", q.dtype)
    output, *lse = plan.returns(result, *[Result(q.shape[:-1], "float32")] * with_lse)

    sequences = query_starts.expect(("sequences + 1",))[0] - 1 if query_starts else q.shape[0]
    if query_starts and sequences < 0:
        raise query_starts.refuse("is empty; it must hold at least its first 0")
    k.expect(("pages" if page_table else sequences, "keys", "kv_heads", "size"))
    v.expect((*k.shape[:3], "size"))
    room = k.shape[1] * (page_table.expect((sequences, "pages"))[1] if page_table else 1)
    if max_keys is not None and not 0 <= max_keys <= room:
        raise ValueError(f"max_keys is {max_keys}, but a sequence has room for {room}")
    call = {
        **_heads_fields(q, k, v, cache_type),
        "output": output.tensor(),
        "sequences": sequences,
        "max_queries": max_queries if query_starts and max_queries is not None else q.shape[-3],
        "max_keys": room if max_keys is None else max_keys,
        "query_starts": optional(query_starts, "int32", (sequences + 1,)),
        "total_queries": query_starts and q.shape[0],
        "key_counts": optional(key_counts, "int32", (sequences,)),
        "page_table": optional(page_table, "int32", (sequences, "pages")),
        "pages_per_sequence": page_table and page_table.shape[1],
        "page_size": page_table and page_size_of(k),
        "causal": causal,
        "window": unless_none("window", window),
        "mask": mask and _mask_fields(mask, q, room),
        "scale": unless_none("scale", scale),
        "soft_cap": soft_cap,
        "alibi_slopes": optional(alibi_slopes, "float32", q.shape[-2:-1]),
        "sinks": optional(sinks, "float32", q.shape[-2:-1]),
        "log_sum_exp": lse[0].address if lse else None,
    }
    plan.call("hx_attention", c.hx_attention_args, **call)
    if query_starts or key_counts or page_table:
        check = functools.partial(_check_indices, call, k.shape[0])
        plan.check_on_host(check, query_starts, key_counts, page_table)


def _heads_fields(q: View, k: View, v: View, cache_type: int | None) -> Fields:
    keys, key_size = cache_fields(k, cache_type, "cache_type")
    values, value_size = cache_fields(v, cache_type, "cache_type")
    heads, kv_heads = q.shape[-2], k.shape[2]
    if key_size != q.shape[-1]:
        raise k.refuse(f"has heads of {key_size} values, but those of q have {q.shape[-1]}")
    if kv_heads == 0 or heads % kv_heads != 0:
        raise k.refuse(f"has {kv_heads} heads, which must divide the {heads} of q")
    for array, size, most in ((k, key_size, MOST_KEY_SIZE), (v, value_size, MOST_VALUE_SIZE)):
        if size % 8 != 0 or not 0 < size <= most:
            raise array.refuse(f"has heads of {size} values; use a multiple of 8, up to {most}")
    return {
        "q": q.tensor(),
        "k": keys,
        "v": values,
        "heads": heads,
        "kv_heads": kv_heads,
        "key_size": key_size,
        "value_size": value_size,
    }


@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[False] = False, **options: Any
) -> ArrayT: ...


@overload
def attention(
    q: ArrayT, k: Array, v: Array, *, return_lse: Literal[True], **options: Any
) -> tuple[ArrayT, ArrayT]: ...


def attention(  # type: ignore[misc]
    q: ArrayT,
    k: Array,
    v: Array,
    *,
    cache_type: int | None = None,
    query_starts: Array | None = None,
    key_counts: Array | None = None,
    page_table: Array | None = None,
    max_queries: int | None = None,
    max_keys: int | None = None,
    causal: bool = False,
    window: int | None = None,
    mask: Array | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
) -> ArrayT | tuple[ArrayT, ArrayT]:
    """Softmax attention. A sequence's queries stand at the positions of its last keys.

    The result is shaped like `q`, with the head size of `v`. A query that sees no key gives 0.

    Args:
        q: [batch, queries, heads, size], or with `query_starts` [all queries, heads, size].
        k: [batch, keys, kv_heads, size], or with `page_table` [pages, page size, kv_heads, size].
            It is float16, bfloat16, or uint8 with each head as the bytes of its blocks.
        v: Likewise, with any head size. It may be a view of `k`, as in MLA.
        cache_type: Q8_0 or Q4_0, for whichever of `k` and `v` is uint8.
        query_starts: [sequences + 1], rising from 0 to the number of queries.
        key_counts: [sequences], for sequences that have fewer than `max_keys`.
        page_table: [sequences, pages]. Entries that no query sees may hold anything.
        max_queries: With `query_starts`, a bound on a sequence's queries. A close one saves time.
        max_keys: A bound on a sequence's keys, if it is less than they have room for.
        causal: Hides the keys after a query.
        window: With `causal`, the number of last positions that a query sees.
        mask: float16, added to the scores. It is shaped like `q`, with the room for keys as its
            last dimension. Any other may be 1.
        scale: Multiplies the scores in place of 1 / sqrt(size).
        soft_cap: Turns a score x into soft_cap * tanh(x / soft_cap), before ALiBi and the mask.
        alibi_slopes: float32 [heads].
        sinks: float32 [heads]: one more score, whose value is 0.
        return_lse: Also returns the float32 log-sum-exp of each query and head.
    """
    layout = (query_starts, key_counts, page_table, max_queries, max_keys)
    scores = (causal, window, mask, scale, soft_cap, alibi_slopes, sinks)
    results: list[ArrayT] = _attention(q, k, v, cache_type, *layout, *scores, return_lse)
    return (results[0], results[1]) if return_lse else results[0]


@operator("Tensor[]")
def _merge_attention(plan: Plan, outputs: View, lse: View) -> None:
    outputs.expect(
        ("parts", "queries", "heads", "size"), ("parts", "batch", "queries", "heads", "size")
    )
    parts, *rows, size = outputs.shape
    output, merged_lse = plan.returns(
        Result((*rows, size), float_named("outputs", outputs.dtype)),
        Result(tuple(rows), "float32"),
    )
    plan.call(
        "hx_attention_merge",
        c.hx_attention_merge_args,
        parts=parts,
        rows=math.prod(rows),
        value_size=size,
        part_outputs=outputs.matrix(),
        part_log_sum_exp=lse.packed("float32", (parts, *rows)),
        output=output.matrix(),
        log_sum_exp=merged_lse.address,
    )


def merge_attention(outputs: ArrayT, lse: Array) -> tuple[ArrayT, ArrayT]:
    """Combines the stacked results of attention over disjoint sets of keys, and gives the output
    and the log-sum-exp over them all."""
    output, merged_lse = _merge_attention(outputs, lse)
    return output, merged_lse
