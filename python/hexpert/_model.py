"""A language model on a device: tokenizing, continuing a text, and chat."""

import ctypes
import dataclasses
import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from ctypes import byref
from typing import Any, Literal, NamedTuple, overload

from . import _requests
from . import _structs as c
from ._download import local_file, local_head
from ._generator import DONE, Generator, Logprob, Request
from ._library import Handle, Type, check, create, describe, engine, kernels
from ._queue import AUTO, CPU, CUDA, open_queue
from ._reply import Reply, Sampling
from ._requests import Constraint, Schema
from ._settings import choose, within

Text = str | Iterable[int]
Conversation = str | Sequence[Mapping[str, Any]]

_ADVISED = Sampling()
_CACHE_TYPES = {kind.name.lower(): kind for kind in (Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0)}
_DRAFT_KINDS = {"auto": 0, "none": 1, "lookup": 2, "mtp": 3}
_DRAFT_MODEL = 4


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


def _open_queue(device: str, threads: int, tier: str | None = None) -> Handle:
    name, colon, index = device.partition(":")
    if name not in ("auto", "cpu", "cuda") or (colon and not (name == "cuda" and index.isdigit())):
        raise ValueError(f"device is {device!r}; it must be 'auto', 'cpu', 'cuda' or 'cuda:N'")
    kind = {"auto": AUTO, "cpu": CPU, "cuda": CUDA}[name]
    gpu = within("the index in device", int(index or 0), 0, 2**31 - 1)
    queue = open_queue(kind, gpu, within("threads", threads, 0, 2**31 - 1), tier)
    return Handle(queue, kernels().hx_queue_destroy)


def _open_model(path: bytes) -> Handle:
    return Handle(create(engine().hx_model_open, path), engine().hx_model_close)


def _copied_tokens(address: Any, count: int) -> list[int]:
    return list((ctypes.c_int32 * count).from_address(address)) if count else []


def _is_batch(given: object) -> bool:
    """Whether it lists several texts or conversations, and not the tokens or messages of one."""
    return (
        isinstance(given, list | tuple) and bool(given) and isinstance(given[0], str | list | tuple)
    )


def _scores_of(request: Request) -> list[Logprob]:
    scores = []
    while (event := request.next_event()).kind != DONE:
        scores += [event.logprob] if event.logprob else []
    return scores


class _Prompt(NamedTuple):
    tokens: list[int]
    chat: Handle | None = None


class Model:
    """Loads a model. Texts run as one batch if they come in a list, or from several threads.

    Args:
        model: A GGUF file, a folder of safetensors, or owner/name[:quant] on Hugging Face.
        device: "cpu", "cuda" or "cuda:N". "auto" takes the first GPU if there is one.
        context: The most tokens in a prompt and its reply. 0 takes the model's, up to 32,768.
        threads: Of the CPU. 0 takes one for each physical core that the process may use.
        cache_type: How keys and values are kept.
        experts: Where they live beside a GPU. "auto" puts there as many as fit.
        gpu_memory: A cap in bytes. 0 allows all that is free.
        ram: Likewise for RAM. The experts past it are read from the disk as they are picked.
        exact: On a GPU, computes a token alike whatever came from the cache. It costs speed.
        chat_template: Jinja text to use in place of the model's own.
        parallel: The most texts that run at once. 0 takes 8, if they fit.
        cache_tokens: The room that they share. 0 takes one context, or up to 16,384 tokens.
        draft: Where guesses of the next tokens come from: "auto", "none", "lookup", "mtp", or a
            smaller model with the same vocabulary, or the file of a head.
        draft_tokens: How many guesses a step has, or under "auto" the most. 0 takes what pays.
        tier: Forces a tier of kernels that `hexpert info` lists, such as "basic".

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
        ram: int = 0,
        exact: bool = False,
        chat_template: str | None = None,
        parallel: int = 0,
        cache_tokens: int = 0,
        draft: str | os.PathLike[str] = "auto",
        draft_tokens: int = 0,
        tier: str | None = None,
    ) -> None:
        args = c.sized(
            c.hx_engine_args,
            context=within("context", context, 0, 2**62),
            cache_type=choose("cache_type", cache_type, _CACHE_TYPES),
            experts=choose("experts", experts, {"auto": 0, "cpu": 1, "gpu": 2}),
            gpu_memory=within("gpu_memory", gpu_memory, 0, 2**62),
            ram=within("ram", ram, 0, 2**62),
            exact=exact,
            cache_tokens=within("cache_tokens", cache_tokens, 0, 2**62),
        )
        sizes = c.sized(
            c.hx_generator_args,
            engine=ctypes.addressof(args),
            parallel=within("parallel", parallel, 0, 2**62),
            draft=_DRAFT_KINDS.get(draft, _DRAFT_MODEL) if isinstance(draft, str) else _DRAFT_MODEL,
            draft_tokens=within("draft_tokens", draft_tokens, 0, 2**62),
        )
        queue = _open_queue(str(device), threads, tier)
        processor = describe(kernels().hx_queue_describe, queue, c.hx_queue_info)
        if processor.gpu_failure:
            warnings.warn(f"running on the CPU: {processor.gpu_failure.decode()}", stacklevel=2)
        on_gpu = processor.device == CUDA
        cpu_queue = _open_queue("cpu", threads) if on_gpu and threads else None
        self._model: Handle | None = (file := _open_model(local_file(model)))
        self._template = (
            None if chat_template is None else _requests.c_text("chat_template", chat_template)
        )
        self._chat: Handle | None = None

        shape = describe(engine().hx_model_describe, file, c.hx_model_info)
        fields = {field.name: getattr(shape, field.name) for field in dataclasses.fields(ModelInfo)}
        self.info = ModelInfo(**fields | {"architecture": shape.architecture.decode()})
        self._bos_token: int = shape.bos_token

        args.model, args.queue = file.address, queue.address
        args.cpu_queue = cpu_queue and cpu_queue.address
        drafter = None
        if sizes.draft == _DRAFT_MODEL:
            drafter = _open_model(local_file(draft))
        elif draft == "mtp" and not shape.has_head and (head := local_head(model)):
            drafter = _open_model(head)
        sizes.draft_model = drafter and drafter.address
        started = create(engine().hx_generator_create, byref(sizes))
        self._generator = Generator(
            Handle(started, engine().hx_generator_destroy, file, drafter, queue, cpu_queue)
        )
        self.device: Literal["cpu", "cuda"] = "cuda" if on_gpu else "cpu"
        self.context = self._generator.context
        if self._generator.paged:
            warnings.warn(f"{model} does not fit in RAM, so it is read as it runs", stacklevel=2)

    def close(self) -> None:
        """Frees the model's memory now, and not when the last reference to it goes."""
        self._generator.close()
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
            return _copied_tokens(tokens.value, count.value)
        finally:
            ctypes.CDLL(None).free(tokens)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """Control tokens add no text, and bytes that are no UTF-8 become U+FFFD."""
        file, length, text = self._file(), ctypes.c_size_t(), bytearray()
        for token in self._checked("tokens", tokens):
            address = engine().hx_token_text(file, token, byref(length))
            text += ctypes.string_at(address, length.value)
        return text.decode(errors="replace")

    def _checked(self, name: str, tokens: Iterable[int]) -> list[int]:
        return [within(f"an id in {name}", token, 0, self.info.vocabulary - 1) for token in tokens]

    def _tokens_of(self, name: str, text: Text, *, bos: bool = True) -> list[int]:
        if isinstance(text, bytes):
            raise TypeError(f"{name} is bytes; it must be str, or token ids")
        return self.tokenize(text, bos=bos) if isinstance(text, str) else self._checked(name, text)

    def _args_for(self, prompt: _Prompt) -> Any:
        if len(prompt.tokens) > self.context:
            raise ValueError(
                f"the prompt has {len(prompt.tokens)} tokens, and the context holds "
                f"{self.context}; load the model with a larger context"
            )
        if prompt.chat:
            return c.sized(c.hx_request_args, prompt=prompt.chat.address)
        return _requests.text_args(prompt.tokens)

    def _reply_to(
        self,
        prompts: _Prompt | list[_Prompt],
        max_tokens: int | None,
        stop: str | Sequence[str],
        sampling: Sampling,
        logprobs: int | None,
        constraint: Constraint,
    ) -> Reply | list[Reply]:
        def start(prompt: _Prompt, read_ahead: int) -> Reply:
            args = self._args_for(prompt)
            args.read_ahead, args.logprobs = read_ahead, logprobs is not None
            _requests.set_ending(args, max_tokens, stop)
            _requests.set_sampling(args, sampling)
            _requests.set_logprobs(args, "logprobs", logprobs or 0)
            _requests.set_constraint(args, constraint)
            return Reply(self._generator.submit(args), prompt.tokens)

        if isinstance(prompts, list):
            return [start(prompt, 0) for prompt in prompts]
        return start(prompts, _requests.READ_AHEAD)

    def _text_prompt(self, text: Text) -> _Prompt:
        tokens = self._tokens_of("prompt", text)
        if not tokens and self._bos_token < 0:
            raise ValueError("the prompt is empty, and the model has no token to begin a text with")
        return _Prompt(tokens or [self._bos_token])

    @overload
    def generate(self, prompt: Text, **options: Any) -> Reply: ...
    @overload
    def generate(self, prompt: list[str] | list[list[int]], **options: Any) -> list[Reply]: ...
    def generate(
        self,
        prompt: Any,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        sampling: Sampling = _ADVISED,
        logprobs: int | None = None,
        schema: Schema | None = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        **settings: Any,
    ) -> Reply | list[Reply]:
        """Continues a text, or tokens, until an end token, a `stop` string, `max_tokens` or the end
        of the context. A list of prompts gives a list of replies, and reading one advances all.

        `logprobs` asks for log-probabilities, with so many of the likeliest tokens beside each. The
        `settings` are fields of Sampling, such as `temperature`, and override `sampling`.

        The text can be held to a JSON `schema`, to a `regex`, or to one of some `choices`."""
        prompts = (
            [*map(self._text_prompt, prompt)] if _is_batch(prompt) else self._text_prompt(prompt)
        )
        sampling = dataclasses.replace(sampling, **settings)
        constraint = Constraint(schema, regex, choices)
        return self._reply_to(prompts, max_tokens, stop, sampling, logprobs, constraint)

    def _chat_prompt(self, messages: Conversation, fields: Mapping[str, Any]) -> _Prompt:
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        request = {"messages": listed, **fields}
        given = {name: value for name, value in request.items() if value is not None}
        data = json.dumps(given, ensure_ascii=False, allow_nan=False).encode()
        file = self._file()
        chat = self._chat = self._chat or Handle(
            create(engine().hx_chat_create, file, self._template), engine().hx_chat_destroy, file
        )
        created = create(engine().hx_prompt_create, chat, data, len(data))
        prompt = Handle(created, engine().hx_prompt_destroy, chat)
        info = describe(engine().hx_prompt_describe, prompt, c.hx_prompt_info)
        return _Prompt(_copied_tokens(info.tokens, info.count), prompt)

    @overload
    def chat(self, messages: Conversation, **options: Any) -> Reply: ...
    @overload
    def chat(self, messages: Sequence[Conversation], **options: Any) -> list[Reply]: ...
    def chat(
        self,
        messages: Any,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        response_format: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        sampling: Sampling = _ADVISED,
        logprobs: int | None = None,
        schema: Schema | None = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        reasoning_budget: int | None = None,
        **settings: Any,
    ) -> Reply | list[Reply]:
        """Answers one message of the user's, or a conversation, or each of a list of them. That and
        the next six arguments are as in OpenAI's chat API, and the rest as in `generate`.
        `reasoning_budget` ends the model's reasoning after so many tokens."""
        fields = {
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "response_format": response_format,
            "reasoning_effort": reasoning_effort,
            "chat_template_kwargs": chat_template_kwargs,
        }
        prompts = (
            [self._chat_prompt(each, fields) for each in messages]
            if _is_batch(messages)
            else self._chat_prompt(messages, fields)
        )
        sampling = dataclasses.replace(sampling, **settings)
        constraint = Constraint(schema, regex, choices, reasoning_budget)
        return self._reply_to(prompts, max_tokens, stop, sampling, logprobs, constraint)

    def _start_scoring(self, text: Text, before: list[int], top: int) -> Request:
        tokens = before + self._tokens_of("text", text, bos=not before)
        if not tokens:
            raise ValueError("the text is empty")
        args = self._args_for(_Prompt(tokens))
        args.no_reply, args.scored_tokens = True, len(tokens) - max(len(before), 1)
        _requests.set_logprobs(args, "top", top)
        return self._generator.submit(args)

    @overload
    def score(self, text: Text, *, prompt: Text = (), top: int = 0) -> list[Logprob]: ...
    @overload
    def score(
        self, text: list[str] | list[list[int]], *, prompt: Text = (), top: int = 0
    ) -> list[list[Logprob]]: ...
    def score(
        self, text: Any, *, prompt: Text = (), top: int = 0
    ) -> list[Logprob] | list[list[Logprob]]:
        """Gives the log-probability of each token of a text that follows `prompt`, with the `top`
        likeliest beside it. Without a prompt, the first token has none. A list of texts is scored
        as one batch."""
        before = self._tokens_of("prompt", prompt)
        requests = [
            self._start_scoring(each, before, top) for each in (text if _is_batch(text) else [text])
        ]
        scores = [_scores_of(request) for request in requests]
        return scores if _is_batch(text) else scores[0]
