"""A language model on a device: tokenizing, continuing a text, and chat."""

import ctypes
import dataclasses
import json
import os
import warnings
from array import array
from collections.abc import Iterable, Mapping, Sequence
from ctypes import byref
from typing import Any, Literal

from . import _sequence
from . import _structs as c
from ._download import local_file
from ._library import Handle, Type, check, create, describe, engine, kernels
from ._queue import AUTO, CPU, CUDA, open_queue
from ._reply import Reply, Sampling, c_text
from ._settings import choose, within

_ADVISED = Sampling()
_CACHE_TYPES = {kind.name.lower(): kind for kind in (Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0)}


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    architecture: str
    parameters: int
    layers: int
    width: int
    experts: int
    """0 in a dense model."""
    experts_used: int
    vocabulary: int
    context: int
    """The length that it was trained for."""


def _open_queue(device: str, threads: int) -> Handle:
    name, colon, index = device.partition(":")
    if name not in ("auto", "cpu", "cuda") or (colon and not (name == "cuda" and index.isdigit())):
        raise ValueError(f"device is {device!r}; it must be 'auto', 'cpu', 'cuda' or 'cuda:N'")
    kind = {"auto": AUTO, "cpu": CPU, "cuda": CUDA}[name]
    gpu = within("the index in device", int(index or 0), 0, 2**31 - 1)
    queue = open_queue(kind, gpu, within("threads", threads, 0, 2**31 - 1))
    return Handle(queue, kernels().hx_queue_destroy)


def _copied_tokens(address: Any, count: int) -> "array[int]":
    return array("i", ctypes.string_at(address, 4 * count))


class Model:
    """Loads a model, which generates one text at a time. Threads may share it, and take turns.

    Args:
        model: A GGUF file, a folder of safetensors, or owner/name[:quant] on Hugging Face.
        device: "cpu", "cuda" or "cuda:N". "auto" takes the first GPU if there is one.
        context: The most tokens in a prompt and its reply. 0 takes the model's, up to 32,768.
        threads: Of the CPU. 0 takes all that the process may use.
        cache_type: How keys and values are kept.
        experts: Where they live beside a GPU. "auto" puts there as many as fit.
        gpu_memory: A cap in bytes. 0 allows all that is free.
        exact: On a GPU, computes a token alike whatever came from the cache. It costs speed.
        chat_template: Jinja text to use in place of the model's own.

    Attributes:
        info: The model's shape.
        device: Where it runs: "cpu" or "cuda".
        context: The length in use.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        context: int = 0,
        threads: int = 0,
        cache_type: Literal["f16", "bf16", "q8_0", "q4_0"] = "f16",
        experts: Literal["auto", "cpu", "gpu"] = "auto",
        gpu_memory: int = 0,
        exact: bool = False,
        chat_template: str | None = None,
    ) -> None:
        args = c.sized(
            c.hx_engine_args,
            context=within("context", context, 0, 2**62),
            cache_type=choose("cache_type", cache_type, _CACHE_TYPES),
            experts=choose("experts", experts, {"auto": 0, "cpu": 1, "gpu": 2}),
            gpu_memory=within("gpu_memory", gpu_memory, 0, 2**62),
            exact=exact,
        )
        queue = _open_queue(str(device), threads)
        on_gpu = describe(kernels().hx_queue_describe, queue, c.hx_queue_info).device == CUDA
        cpu_queue = _open_queue("cpu", threads) if on_gpu and threads else None
        opened = create(engine().hx_model_open, local_file(model))
        self._model: Handle | None = (file := Handle(opened, engine().hx_model_close))
        self._template = None if chat_template is None else c_text("chat_template", chat_template)
        self._chat: Handle | None = None

        shape = describe(engine().hx_model_describe, file, c.hx_model_info)
        fields = {field.name: getattr(shape, field.name) for field in dataclasses.fields(ModelInfo)}
        self.info = ModelInfo(**fields | {"architecture": shape.architecture.decode()})
        self._bos_token: int = shape.bos_token

        args.model, args.queue = file.address, queue.address
        args.cpu_queue = cpu_queue and cpu_queue.address
        started = create(engine().hx_engine_create, byref(args))
        self._sequence = _sequence.Sequence(
            Handle(started, engine().hx_engine_destroy, file, queue, cpu_queue)
        )
        self.device: Literal["cpu", "cuda"] = "cuda" if on_gpu else "cpu"
        self.context = self._sequence.context
        if self._sequence.paged:
            warnings.warn(f"{model} does not fit in RAM, so it is read as it runs", stacklevel=2)

    def close(self) -> None:
        """Frees the model's memory now, and not when the last reference to it goes."""
        self._sequence.close()
        self._model = self._chat = None

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _file(self) -> Handle:
        if (file := self._model) is None:
            raise ValueError("the model is closed")
        return file

    def tokenize(self, text: str, *, bos: bool = True, special: bool = False) -> list[int]:
        """`bos` starts with the token that the model may want. `special` reads <|im_end|> and the
        like as control tokens, and not as text."""
        if not isinstance(text, str):
            raise TypeError(f"text is {type(text).__name__}; it must be str")
        data = text.encode()
        args = c.sized(
            c.hx_tokenize_args, text=data, length=len(data), no_bos=not bos, parse_control=special
        )
        tokens, count = ctypes.c_void_p(), ctypes.c_int64()
        check(engine().hx_tokenize(self._file(), byref(args), byref(tokens), byref(count)))
        try:
            return _copied_tokens(tokens, count.value).tolist()
        finally:
            ctypes.CDLL(None).free(tokens)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """Control tokens add no text, and bytes that are no UTF-8 become U+FFFD."""
        file, length, text = self._file(), ctypes.c_size_t(), bytearray()
        for token in self._checked("tokens", tokens):
            address = engine().hx_token_text(file, token, byref(length))
            text += ctypes.string_at(address, length.value)
        return text.decode(errors="replace")

    def _checked(self, name: str, tokens: Iterable[int]) -> "array[int]":
        last = self.info.vocabulary - 1
        return array("i", [within(f"an id in {name}", token, 0, last) for token in tokens])

    def generate(
        self,
        prompt: str | Iterable[int],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        sampling: Sampling = _ADVISED,
    ) -> Reply:
        """Continues a text, or tokens, until an end token, a `stop` string, `max_tokens` or the end
        of the context."""
        if isinstance(prompt, bytes):
            raise TypeError("prompt is bytes; it must be str, or token ids")
        given = self.tokenize(prompt) if isinstance(prompt, str) else prompt
        tokens = self._checked("prompt", given)
        if not tokens and self._bos_token < 0:
            raise ValueError("the prompt is empty, and the model has no token to begin a text with")
        tokens = tokens or array("i", [self._bos_token])
        return Reply(self._file(), self._sequence, None, tokens, max_tokens, stop, sampling)

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | None = None,
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        sampling: Sampling = _ADVISED,
    ) -> Reply:
        """Answers one message of the user's, or a conversation. That and the next five arguments
        are as in OpenAI's chat API."""
        request = {
            "messages": [{"role": "user", "content": messages}]
            if isinstance(messages, str)
            else messages,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "reasoning_effort": reasoning_effort,
            "chat_template_kwargs": chat_template_kwargs,
        }
        given = {name: value for name, value in request.items() if value is not None}
        data = json.dumps(given, ensure_ascii=False, allow_nan=False).encode()
        file = self._file()
        chat = self._chat = self._chat or Handle(
            create(engine().hx_chat_create, file, self._template), engine().hx_chat_destroy, file
        )
        created = create(engine().hx_prompt_create, chat, data, len(data))
        prompt = Handle(created, engine().hx_prompt_destroy, chat)
        info = describe(engine().hx_prompt_describe, prompt, c.hx_prompt_info)
        if info.count == 0:
            raise ValueError("the chat template made an empty prompt of these messages")
        tokens = _copied_tokens(info.tokens, info.count)
        return Reply(file, self._sequence, prompt, tokens, max_tokens, stop, sampling)
