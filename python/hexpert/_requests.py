"""From the arguments of Model's methods to an hx_request_args."""

import ctypes
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import _structs as c
from ._reply import Sampling
from ._settings import within

# A lone reply runs this far ahead of its reader while the model works for others. That keeps the
# replies of several threads in one batch, and soon stops one that is no longer read.
READ_AHEAD = 16

Schema = Mapping[str, Any] | str


class Constraint(NamedTuple):
    schema: Schema | None
    regex: str | None
    choices: Sequence[str] | None
    reasoning_budget: int | None = None


def c_text(name: str, text: str) -> bytes:
    if "\0" in text:
        raise ValueError(f"{name} holds a NUL character")
    return text.encode()


def text_args(tokens: Sequence[int]) -> Any:
    return c.sized(
        c.hx_request_args, tokens=(ctypes.c_int32 * len(tokens))(*tokens), count=len(tokens)
    )


def set_logprobs(args: Any, name: str, top: int) -> None:
    args.top_logprobs = within(name, top, 0, 20)


def set_sampling(args: Any, sampling: Sampling) -> None:
    for name in ("temperature", "top_p", "min_p", "repetition_penalty"):
        if (given := getattr(sampling, name)) is not None:
            setattr(args, name, ctypes.pointer(ctypes.c_double(given)))
    if sampling.top_k is not None:
        args.top_k = ctypes.pointer(ctypes.c_int64(min(sampling.top_k, 2**31 - 1)))
    if sampling.seed is not None:
        args.seed = ctypes.pointer(ctypes.c_uint64(sampling.seed))
    args.presence_penalty = sampling.presence_penalty or 0
    args.frequency_penalty = sampling.frequency_penalty or 0


def set_ending(args: Any, max_tokens: int | None, stop: str | Sequence[str]) -> None:
    if max_tokens is not None and max_tokens < 0:
        raise ValueError(f"max_tokens is {max_tokens}; it must not be negative")
    args.max_tokens, args.no_reply = min(max_tokens or 0, 2**62), max_tokens == 0
    texts = [c_text("stop", text) for text in ([stop] if isinstance(stop, str) else stop)]
    args.stops, args.stop_count = (ctypes.c_char_p * len(texts))(*texts), len(texts)


def set_constraint(args: Any, constraint: Constraint) -> None:
    schema, regex, choices, budget = constraint
    if schema is not None:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        args.schema = c_text("schema", text)
    if regex is not None:
        args.regex = c_text("regex", regex)
    if choices is not None:
        if isinstance(choices, str) or not all(isinstance(text, str) for text in choices):
            raise TypeError("choices must be a list of strings")
        texts = [c_text("choices", text) for text in choices]
        args.choices, args.choice_count = (ctypes.c_char_p * len(texts))(*texts), len(texts)
    if budget is not None:
        budget = within("reasoning_budget", budget, 0, 2**62)
        args.reasoning_budget = ctypes.pointer(ctypes.c_int64(budget))
