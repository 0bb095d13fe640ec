"""Text as a model generates it."""

import ctypes
import secrets
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from . import _sequence
from . import _structs as c
from ._library import Handle, check, create, describe, engine

_KINDS: dict[int, Any] = {1: "content", 2: "reasoning", 3: "call", 4: "arguments"}
_END = 5


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. None takes what the model's file advises."""

    temperature: float | None = None
    """0 gives the best token."""
    top_k: int | None = None
    """0 keeps all."""
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    """This and the next two fall on the reply's tokens, and not on the prompt's."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    """The same seed gives the same text. None takes a new one."""


class Piece(NamedTuple):
    """A "call" begins a tool call with its name, and "arguments" are more of that call's JSON."""

    kind: Literal["content", "reasoning", "call", "arguments"]
    text: str


def c_text(name: str, text: str) -> bytes:
    if "\0" in text:
        raise ValueError(f"{name} holds a NUL character")
    return text.encode()


def _feed_for(model: Handle, sampling: Sampling) -> Any:
    advised = describe(engine().hx_model_sampling, model, c.hx_sampling_info)
    feed = c.sized(c.hx_feed, seed=secrets.randbits(64))
    for name, given in vars(sampling).items():
        if given is not None:
            setattr(feed, name, min(given, 2**31 - 1) if name == "top_k" else given)
        elif name != "seed":
            setattr(feed, name, getattr(advised, name))
    if feed.top_p == 0:  # to the engine it means no limit
        feed.temperature = 0
    return feed


class Reply(Iterator[str]):
    """Yields the content, as strings. The model runs only while you iterate, so to stop it, stop.

    Attributes:
        prompt_tokens: What it continues.
        tokens: Those generated so far, with the end token.
        finish_reason: None, until it is "stop", "length" or "tool_calls".
    """

    def __init__(
        self,
        model: Handle,
        sequence: _sequence.Sequence,
        prompt: Handle | None,
        prompt_tokens: "array[int]",
        max_tokens: int | None,
        stop: str | Sequence[str],
        sampling: Sampling,
    ) -> None:
        room = sequence.context - len(prompt_tokens) + 1  # the last token is never fed
        if room < 1:
            raise ValueError(
                f"the prompt has {len(prompt_tokens)} tokens, and the context holds "
                f"{sequence.context}; load the model with a larger context"
            )
        if max_tokens is not None and max_tokens < 0:
            raise ValueError(f"max_tokens is {max_tokens}; it must not be negative")
        self.prompt_tokens: list[int] = prompt_tokens.tolist()
        self.tokens: list[int] = []
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self._limit = room if max_tokens is None else min(room, max_tokens)
        self._sequence, self._text = sequence, prompt_tokens
        self._feed = _feed_for(model, sampling)
        self._pieces: list[Piece] = []
        self._taken = 0

        texts = [c_text("stop", text) for text in ([stop] if isinstance(stop, str) else stop)]
        stops = (ctypes.c_char_p * len(texts))(*texts)
        args = c.sized(c.hx_reply_args, model=model.address, prompt=prompt and prompt.address)
        args.stops, args.stop_count = ctypes.addressof(stops), len(texts)
        parser = create(engine().hx_reply_create, ctypes.byref(args))
        self._parser = Handle(parser, engine().hx_reply_destroy, model, prompt, stops)

    def __next__(self) -> str:
        for piece in self.pieces():
            if piece.kind == "content":
                return piece.text
        raise StopIteration

    def pieces(self) -> Iterator[Piece]:
        """Iterates over the rest of the reply with its reasoning and tool calls."""
        while self._taken < len(self._pieces) or self.finish_reason is None:
            if self._taken == len(self._pieces):
                self._advance()
            else:
                self._taken += 1
                yield self._pieces[self._taken - 1]

    def message(self) -> dict[str, Any]:
        """Finishes the reply, and gives all of it as a message to add to the conversation."""
        while self.finish_reason is None:
            self._advance()
        message: dict[str, Any] = {"role": "assistant", "content": self._joined("content")}
        if reasoning := self._joined("reasoning"):
            message["reasoning_content"] = reasoning
        for index, (kind, text) in enumerate(self._pieces):
            if kind == "call":
                function = {"name": text, "arguments": ""}
                call = {"id": self._call_id(index), "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            elif kind == "arguments":
                function["arguments"] += text
        return message

    def _call_id(self, piece: int) -> str:
        """Apart from the conversation's others, in the nine characters that some templates want."""
        return f"{len(self.prompt_tokens) % 16**5:05x}{piece % 16**4:04x}"

    def _joined(self, kind: str) -> str:
        return "".join(piece.text for piece in self._pieces if piece.kind == kind)

    def _advance(self) -> None:
        if len(self.tokens) >= self._limit:
            check(engine().hx_reply_cut_off(self._parser))
            self._collect()
            self.finish_reason = self.finish_reason or "length"
            return
        self._feed.history = _sequence.address_of(self._text, len(self.prompt_tokens))
        self._feed.history_length = len(self.tokens)
        token = self._sequence.next_token(self._text, self._feed)
        self._text.append(token)
        self.tokens.append(token)
        check(engine().hx_reply_add(self._parser, token))
        self._collect()

    def _collect(self) -> None:
        text, length = ctypes.c_void_p(), ctypes.c_size_t()
        while kind := engine().hx_reply_next(
            self._parser, ctypes.byref(text), ctypes.byref(length)
        ):
            if kind == _END:
                called = any(piece.kind == "call" for piece in self._pieces)
                self.finish_reason = "tool_calls" if called else "stop"
            elif kind in _KINDS and (length.value > 0 or _KINDS[kind] == "call"):
                decoded = ctypes.string_at(text, length.value).decode()
                self._pieces.append(Piece(_KINDS[kind], decoded))
