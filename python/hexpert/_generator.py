"""The library's generator, and the events of its requests."""

import ctypes
import os
import threading
import weakref
from ctypes import byref
from typing import Any, NamedTuple

from . import _structs as c
from ._library import ERROR_DATA, Handle, check, create, describe, engine, last_error

TOKEN, TEXT, DONE = 2, 3, 4


class Logprob(NamedTuple):
    """A token's natural log-probability, as the model gives it: before temperature and penalties.
    `top` has those of the likeliest tokens in its place, the best first."""

    token: int
    logprob: float
    top: dict[int, float]


class Event(NamedTuple):
    kind: int
    token: int
    logprob: Logprob | None
    piece: int
    text: str
    finish: int
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int


class Generator:
    """It holds its requests' handles, so that closing it frees the memory whoever holds a reply. A
    call under way keeps the handles that it uses until it ends."""

    def __init__(self, handle: Handle) -> None:
        info = describe(engine().hx_generator_describe, handle, c.hx_generator_info)
        plan = c.hx_engine_info.from_address(info.engine)
        self.context: int = plan.context
        self.paged: bool = plan.paged
        self._handle: Handle | None = handle
        self._requests: weakref.WeakKeyDictionary[Request, Handle] = weakref.WeakKeyDictionary()
        self._process = os.getpid()

    def close(self) -> None:
        self._handle = None
        self._requests = weakref.WeakKeyDictionary()

    def _usable(self, handle: Handle | None) -> Handle:
        if os.getpid() != self._process:
            raise RuntimeError("a Model can't generate after a fork; load it in the child")
        if handle is None or self._handle is None:
            raise ValueError("the model is closed")
        return handle

    def submit(self, args: Any) -> "Request":
        generator = self._usable(self._handle)
        created = create(engine().hx_request_submit, generator, byref(args))
        request = Request(self, args.top_logprobs)
        self._requests[request] = Handle(created, engine().hx_request_destroy, generator)
        return request

    def handle_of(self, request: "Request") -> Handle:
        return self._usable(self._requests.get(request))

    def step(self) -> None:
        engine().hx_generator_step(self._usable(self._handle))


class Request:
    """It is cancelled once nothing refers to it."""

    def __init__(self, generator: Generator, top_logprobs: int) -> None:
        self._generator = generator
        self._top_logprobs = top_logprobs
        self._event = c.sized(c.hx_event)
        self._lock = threading.Lock()  # an event's text lasts only until the next is asked for

    def next_event(self) -> Event:
        """Runs the model until there is one. Python gets to see Ctrl-C between two steps."""
        while (event := self._poll()) is None:
            self._generator.step()
        return event

    def _poll(self) -> Event | None:
        handle, event = self._generator.handle_of(self), self._event
        with self._lock:
            status = engine().hx_request_next(handle, byref(event))
            if status == ERROR_DATA:  # the model's fault, and not an argument's
                raise RuntimeError(last_error())
            check(status)
            if not event.kind:
                return None
            text = ctypes.string_at(event.text, event.length).decode()
            logprob = self._logprob_at(event.logprobs) if event.logprobs else None
            return Event(
                event.kind,
                event.token,
                logprob,
                event.piece,
                text,
                event.finish,
                event.cached_tokens,
                event.drafted_tokens,
                event.accepted_tokens,
            )

    def _logprob_at(self, address: int) -> Logprob:
        own, *top = (c.hx_logprob * (1 + self._top_logprobs)).from_address(address)
        return Logprob(own.token, own.value, {other.token: other.value for other in top})
