"""Drawing tokens from probabilities or logits."""

import numbers
from typing import Any

from .. import _structs as c
from .._operator import backend_of, operator
from .._plan import Plan, Result
from .._view import Array, ArrayT, Fields, Late, View, optional


def _rows_fields(plan: Plan, values: View) -> Fields:
    rows, vocabulary = values.expect(("rows", "vocabulary"))
    (tokens,) = plan.returns(Result((rows,), "int32"))
    values.expect_dtype("float32")
    if vocabulary == 0:
        raise values.refuse("has no tokens to draw from")
    stride = values.outer_step(1)
    return {"row_stride": stride, "rows": rows, "vocabulary": vocabulary, "tokens": tokens.address}


def _random_fields(
    rows: int, seed: Late, row_seeds: View | None, offset: Late, row_offsets: View | None
) -> Fields:
    return {
        "seed": seed,
        "offset": offset,
        "row_seeds": optional(row_seeds, "int64", (rows,)),
        "row_offsets": optional(row_offsets, "int64", (rows,)),
    }


@operator()
def _sample_top_p(
    plan: Plan,
    probs: View,
    top_p: View,
    common_seed: Late,
    seed: View | None,
    common_offset: Late,
    offset: View | None,
) -> None:
    fields = _rows_fields(plan, probs)
    plan.call(
        "hx_sample_top_p",
        c.hx_sample_top_p_args,
        probabilities=probs.address,
        top_p=top_p.packed("float32", probs.shape[:1]),
        random=_random_fields(probs.shape[0], common_seed, seed, common_offset, offset),
        **fields,
    )


@operator()
def _sample_logits(
    plan: Plan,
    logits: View,
    temperature: View | None,
    top_k: View | None,
    top_p: View | None,
    min_p: View | None,
    history: View | None,
    repetition_penalty: View | None,
    presence_penalty: View | None,
    frequency_penalty: View | None,
    common_seed: Late,
    seed: View | None,
    common_offset: Late,
    offset: View | None,
) -> None:
    fields = _rows_fields(plan, logits)
    rows = logits.shape[0]
    penalties = (repetition_penalty, presence_penalty, frequency_penalty)
    for setting in (temperature, top_p, min_p, *penalties):
        if setting:
            fields[setting.name] = setting.packed("float32", (rows,))
    if any(penalties) and not history:
        raise ValueError("penalties need a history")
    plan.call(
        "hx_sample_logits",
        c.hx_sample_logits_args,
        logits=logits.address,
        top_k=optional(top_k, "int32", (rows,)),
        history=optional(history, "int32", (rows, "length")),
        history_length=history and history.shape[1],
        random=_random_fields(rows, common_seed, seed, common_offset, offset),
        **fields,
    )


def _for_each_row(values: Any, name: str, setting: object, dtype: str = "float32") -> Any:
    if not isinstance(setting, (int, float, numbers.Real)):
        return setting
    return backend_of(values, name).full(values, len(values), setting, dtype)


def _word_or_array(given: Any) -> tuple[Any, Any]:
    if not isinstance(given, (int, numbers.Integral)):
        return 0, given
    word = int(given) if not isinstance(given, int) else given
    return (word - 2**64 if word >= 2**63 else word), None


def _randomness(values: Any, name: str, seed: object, offset: object) -> tuple[Any, ...]:
    if seed is None:
        seed = backend_of(values, name).random_seeds(values, len(values))
    return (*_word_or_array(seed), *_word_or_array(offset))


def sample_top_p(
    probs: ArrayT,
    top_p: Array | float,
    *,
    seed: Array | int | None = None,
    offset: Array | int = 0,
) -> ArrayT:
    """Draws an int32 token for each row, from its best ones up to the one that passes `top_p`.

    A row that is all zero, or holds a negative or non-finite value, gives -1.

    Args:
        probs: float32 [rows, vocabulary].
        top_p: A number, or float32 [rows].
        seed: A number, with which each row draws its own way, or int64 [rows], with which a row's
            draw does not depend on its place. None takes seeds from PyTorch's or NumPy's generator.
        offset: A number, or int64 [rows]. With a seed, change it for each call.
    """
    top_p = _for_each_row(probs, "probs", top_p)
    tokens: ArrayT = _sample_top_p(probs, top_p, *_randomness(probs, "probs", seed, offset))
    return tokens


def sample_logits(
    logits: ArrayT,
    *,
    temperature: Array | float | None = None,
    top_k: Array | int | None = None,
    top_p: Array | float | None = None,
    min_p: Array | float | None = None,
    history: Array | None = None,
    repetition_penalty: Array | float | None = None,
    presence_penalty: Array | float | None = None,
    frequency_penalty: Array | float | None = None,
    seed: Array | int | None = None,
    offset: Array | int = 0,
) -> ArrayT:
    """Applies penalties, temperature, top-k, top-p and min-p, in that order, and draws as
    `sample_top_p` does.

    Each setting is a number, or [rows] in float32 (`top_k`: int32). A temperature of 0 gives the
    best token. Penalties fall on the tokens in `history`, [rows, length], which is padded with -1.
    A row that is all -infinity, or holds NaN or +infinity, gives -1.
    """
    penalties = (repetition_penalty, presence_penalty, frequency_penalty)
    tokens: ArrayT = _sample_logits(
        logits,
        _for_each_row(logits, "logits", temperature),
        _for_each_row(logits, "logits", top_k, "int32"),
        _for_each_row(logits, "logits", top_p),
        _for_each_row(logits, "logits", min_p),
        history,
        *[_for_each_row(logits, "logits", penalty) for penalty in penalties],
        *_randomness(logits, "logits", seed, offset),
    )
    return tokens
