"""Quantized mixture-of-experts language models, and their kernels, on CPUs and GPUs."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from ._generator import Logprob
from ._library import Type, version
from ._model import Model, ModelInfo
from ._reply import Piece, Reply, Sampling

if TYPE_CHECKING:
    from . import flashinfer as flashinfer
    from . import ops as ops
    from . import vllm as vllm
else:

    def __getattr__(name: str) -> ModuleType:
        # These import PyTorch, which takes seconds that a user of Model should not spend.
        if name in ("flashinfer", "ops", "vllm"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["Logprob", "Model", "ModelInfo", "Piece", "Reply", "Sampling", "Type", "version"]
