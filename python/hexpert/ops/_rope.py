"""Rotary position embedding, with the head norms before it and the cache write after it."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _structs as c
from .._operator import operator
from .._plan import Plan
from .._settings import choose, unless_none
from .._view import Array, Fields, Late, View, optional, view
from ._attention import cache_fields, page_size_of

MOST_HEAD_SIZE = 1024
SCALINGS = {"linear": 1, "yarn": 2, "llama3": 3}


class Scaling(NamedTuple):
    """How the rotation is slowed, to make the context `factor` times longer."""

    kind: str
    """One of "linear", "yarn" and "llama3"."""
    factor: float
    original_context: int | None = None
    """For YaRN and Llama 3."""
    fast_turns: float | None = None
    """YaRN's beta_fast (32), or Llama 3's high frequency factor (4)."""
    slow_turns: float | None = None
    """YaRN's beta_slow (1), or Llama 3's low frequency factor (1)."""
    magnitude: float | None = None
    """Multiplies what turns, in place of 1, or of YaRN's 1 + 0.1 ln(factor)."""


class CacheWrite(NamedTuple):
    """Where the rotated keys, and their values, go in a paged cache."""

    slots: Array
    """Like the positions. Slot s is token s % page size of page s // page size; -1 is none."""
    k_pages: Array
    """[pages, page size, kv_heads, size], as `attention` takes it."""
    v: Array | None = None
    """Like k, with any head size."""
    v_pages: Array | None = None
    type: int | None = None
    """Q8_0 or Q4_0, for pages that are uint8."""


def heads_fields(q: View, k: View | None, rotary_dim: int | None, interleaved: bool) -> Fields:
    *places, heads, size = q.expect(
        ("tokens", "heads", "size"), ("batch", "tokens", "heads", "size")
    )
    if size % 2 != 0 or not 0 < size <= MOST_HEAD_SIZE:
        raise q.refuse(f"has heads of {size} values; use an even number up to {MOST_HEAD_SIZE}")
    return {
        "q": q.tensor(written=True),
        "q_heads": heads,
        "k_heads": k and k.expect((*places, "heads", size))[-2],
        "k": k and k.tensor(written=True),
        "batch": places[0] if len(places) == 2 else 1,
        "tokens": places[-1],
        "head_size": size,
        "rotary_dim": unless_none("rotary_dim", rotary_dim),
        "pairing": 0 if interleaved else 1,
    }


def _scaling_fields(scaling: Scaling) -> Fields:
    return {
        "scaling": choose("scaling.kind", scaling.kind, SCALINGS),
        "factor": scaling.factor,
        "original_context": scaling.original_context,
        "fast_turns": unless_none("scaling.fast_turns", scaling.fast_turns),
        "slow_turns": unless_none("scaling.slow_turns", scaling.slow_turns),
        "magnitude": unless_none("scaling.magnitude", scaling.magnitude),
    }


def _check_slots(room: int, slots: Any) -> None:
    if slots.size > 0 and slots.max() >= room:
        raise ValueError(f"cache.slots holds {slots.max()}, but the pages have {room} slots")


def _pages_fields(pages: View, source: View, number: int | None) -> Fields:
    fields, size = cache_fields(pages, number, "cache.type", written=True)
    if size != source.shape[-1]:
        raise pages.refuse(f"has heads of {size} values, but {source.name} has {source.shape[-1]}")
    return fields


def _cache_fields(plan: Plan, cache: CacheWrite, k: View) -> Fields:
    k_pages = view(cache.k_pages)
    pages, page_size, *_ = k_pages.expect(("pages", "page size", k.shape[-2], "size"))
    fields = {
        "cache_slots": view(cache.slots).packed("int32", k.shape[:-2]),
        "page_size": page_size_of(k_pages),
        "k_cache": _pages_fields(k_pages, k, cache.type),
    }
    plan.check_on_host(functools.partial(_check_slots, pages * page_size), view(cache.slots))
    if cache.v is None and cache.v_pages is None:
        return fields
    if cache.v is None or cache.v_pages is None:
        raise ValueError("cache.v and cache.v_pages must be given together")
    v, v_pages = view(cache.v), view(cache.v_pages)
    v_pages.expect((*k_pages.shape[:3], "size"))
    return fields | {
        "value_size": v.expect((*k.shape[:-1], "size"))[-1],
        "v": v.tensor(),
        "v_cache": _pages_fields(v_pages, v, cache.type),
    }


@operator("()", writes=("q", "k", "cache.k_pages", "cache.v_pages"))
def _rope(
    plan: Plan,
    q: View,
    k: View | None,
    positions: View | None,
    start_position: Late,
    base: float,
    rotary_dim: int | None,
    interleaved: bool,
    scaling: Scaling | None,
    frequency_divisors: tuple[float, ...] | None,
    q_norm: View | None,
    k_norm: View | None,
    epsilon: float,
    cache: CacheWrite | None,
) -> None:
    plan.returns()
    fields = heads_fields(q, k, rotary_dim, interleaved)
    fields |= _scaling_fields(scaling) if scaling else {}
    size = q.shape[-1]
    if k:
        fields |= _cache_fields(plan, cache, k) if cache else {}
    elif cache or k_norm:
        raise ValueError("cache and k_norm need k")
    if frequency_divisors is not None:
        pairs = (rotary_dim or size) // 2
        if len(frequency_divisors) != pairs:
            raise ValueError(f"frequency_divisors must have one entry for each of {pairs} pairs")
        fields["frequency_divisors"] = plan.keep((ctypes.c_float * pairs)(*frequency_divisors))
    plan.call(
        "hx_rope",
        c.hx_rope_args,
        positions=optional(positions, "int32", q.shape[:-2]),
        start_position=start_position,
        base=unless_none("base", base),
        q_norm={"weight": optional(q_norm, "float32", (size,)), "epsilon": epsilon},
        k_norm={"weight": optional(k_norm, "float32", (size,)), "epsilon": epsilon},
        **fields,
    )


def rope(
    q: Array,
    k: Array | None = None,
    positions: Array | int = 0,
    *,
    base: float = 10000.0,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    scaling: Scaling | None = None,
    frequency_divisors: Sequence[float] | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    epsilon: float = 1e-6,
    cache: CacheWrite | None = None,
) -> None:
    """Rotates q and k in place. Pair i turns by position * base^(-2i / rotary_dim).

    Args:
        q: [tokens, heads, size] or [batch, tokens, heads, size], such as a slice of fused QKV.
        k: Likewise, with any number of heads.
        positions: [tokens] or [batch, tokens], or the first token's position.
        base: Also known as theta.
        rotary_dim: How many leading values of a head turn, if not all.
        interleaved: Pairs neighbours, and not the two halves of what turns.
        scaling: For a longer context.
        frequency_divisors: Numbers that slow each pair, as GGUF's rope_freqs.
        q_norm: float32 [size]: the weight of an RMS norm that each head of q goes through first.
        k_norm: Likewise.
        epsilon: That of the norms.
        cache: Also stores the keys and values.
    """
    start = (None, positions) if isinstance(positions, int) else (positions, 0)
    _rope(
        q,
        k,
        *start,
        base,
        rotary_dim,
        interleaved,
        *((None,) * 6 if scaling is None else scaling),
        None if frequency_divisors is None else tuple(frequency_divisors),
        q_norm,
        k_norm,
        epsilon,
        *((None,) * 5 if cache is None else cache),
    )
