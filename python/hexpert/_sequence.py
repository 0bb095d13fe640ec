"""An engine with one sequence, which remembers its tokens so that a prompt's start is reused."""

import os
import threading
from array import array
from ctypes import addressof, byref, c_int32
from typing import Any

from . import _structs as c
from ._library import Handle, check, describe, engine


def address_of(tokens: "array[int]", index: int = 0) -> int:
    return tokens.buffer_info()[0] + index * tokens.itemsize


class Sequence:
    """No lock is held between tokens. Each step states the whole text that it continues, so replies
    may be abandoned, or take turns."""

    def __init__(self, handle: Handle) -> None:
        info = describe(engine().hx_engine_describe, handle, c.hx_engine_info)
        self.context: int = info.context
        self.paged: bool = info.paged
        self._batch = info.batch
        self._engine: Handle | None = handle
        self._cached = array("i")
        self._lock = threading.Lock()
        self._process = os.getpid()

    def close(self) -> None:
        self._engine = None  # a step under way keeps it until it ends

    def next_token(self, tokens: "array[int]", feed: Any) -> int:
        """Draws the token that follows, under the settings in an hx_feed."""
        if os.getpid() != self._process:
            raise RuntimeError("a Model can't generate after a fork; load it in the child")
        sampled = c_int32()
        with self._lock:
            self._rewind(tokens)
            while (start := len(self._cached)) < len(tokens):
                end = min(start + self._batch, len(tokens))
                feed.tokens, feed.count = address_of(tokens, start), end - start
                feed.sampled = addressof(sampled) if end == len(tokens) else None
                check(engine().hx_engine_step(self._open_engine(), byref(feed), 1))
                self._cached += tokens[start:end]
        if sampled.value < 0:
            raise RuntimeError("the model's logits are not numbers; its file may be damaged")
        return sampled.value

    def _open_engine(self) -> Handle:
        if (handle := self._engine) is None:
            raise ValueError("the model is closed")
        return handle

    def _rewind(self, tokens: "array[int]") -> None:
        """Leaves at least the last token to feed. After an interrupt or a failure, the engine may
        hold more or less than is remembered here, so it has the last word."""
        shared = min(len(self._cached), len(tokens) - 1)
        if self._cached[:shared] != tokens[:shared]:
            shared = next(i for i in range(shared) if self._cached[i] != tokens[i])
        handle = self._open_engine()
        shared = engine().hx_sequence_reusable(handle, 0, shared)
        del self._cached[shared:]
        check(engine().hx_sequence_truncate(handle, 0, shared))
