"""Text as a model generates it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ._generator import DONE, TEXT, TOKEN, Logprob, Request

_KINDS: dict[int, Any] = {1: "content", 2: "reasoning", 3: "call", 4: "arguments"}
_FINISH_REASONS: dict[int, Any] = {1: "stop", 2: "tool_calls", 3: "length"}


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


class Reply(Iterator[str]):
    """Yields the content, as strings. The model runs only while you iterate, so to stop it, stop.

    Attributes:
        prompt_tokens: What it continues.
        cached_tokens: How many of those the prefix cache gave, once the reply has begun.
        drafted_tokens: How many tokens were guessed ahead, so far.
        accepted_tokens: How many of those guesses held.
        tokens: Those generated so far, with the end token.
        logprobs: One for each of `tokens`, if they were asked for.
        finish_reason: None, until it is "stop", "length" or "tool_calls".
    """

    def __init__(self, request: Request, prompt_tokens: list[int]) -> None:
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self._request: Request | None = request
        self._pieces: list[Piece] = []
        self._taken = 0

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
        if (request := self._request) is None:
            return
        event = request.next_event()
        self.cached_tokens = event.cached_tokens
        self.drafted_tokens, self.accepted_tokens = event.drafted_tokens, event.accepted_tokens
        if event.kind == TOKEN:
            self.tokens.append(event.token)
            self.logprobs += [event.logprob] if event.logprob else []
        elif event.kind == TEXT and (kind := _KINDS.get(event.piece)):
            self._pieces += [Piece(kind, event.text)] if event.text or kind == "call" else []
        elif event.kind == DONE:
            self.finish_reason, self._request = _FINISH_REASONS[event.finish], None
