"""Drop-ins for two of FlashInfer's operators, on CUDA and CPU tensors."""

from typing import Literal, overload

import torch

from . import _structs as c
from . import ops
from ._operator import operator
from ._plan import Plan
from ._torch import narrowed
from ._view import View
from .ops._rope import SCALINGS, heads_fields

__all__ = ["apply_rope_pos_ids_inplace", "top_p_sampling_from_probs"]

_SPREAD = 0x5851F42D4C957F2D  # odd, so that seeds which are close draw from offsets far apart


def _check(name: str, given: object, device: torch.device, *lengths: int) -> torch.Tensor:
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{name} is {type(given).__name__}; it must be a tensor")
    if given.device != device:
        raise ValueError(f"{name} is on {given.device}, but probs is on {device}")
    if given.dim() != 1 or (lengths and len(given) not in lengths):
        wanted = " or ".join(f"[{length}]" for length in lengths or ["batch"])
        raise ValueError(f"{name} has shape {list(given.shape)}; it must be {wanted}")
    return given


def _offsets(
    seed: int | torch.Tensor, offset: int | torch.Tensor, probs: torch.Tensor
) -> int | torch.Tensor:
    """Folds the two into one, so that numbers and tensors of equal values draw alike."""
    if not isinstance(seed, torch.Tensor) and not isinstance(offset, torch.Tensor):
        return (int(seed) * _SPREAD + int(offset)) % 2**64
    words = []
    for name, given in (("seed", seed), ("offset", offset)):
        tensor = _check(name, given, probs.device, 1, len(probs))
        if tensor.dtype not in (torch.int64, torch.uint64):
            raise TypeError(f"{name} is {tensor.dtype}; it must be int64 or uint64")
        words.append(tensor.view(torch.int64).expand(len(probs)))
    return torch.add(words[1], words[0], alpha=_SPREAD).contiguous()


@overload
def top_p_sampling_from_probs(
    probs: torch.Tensor,
    top_p: torch.Tensor | float,
    indices: torch.Tensor | None = ...,
    deterministic: bool = ...,
    generator: torch.Generator | None = ...,
    check_nan: bool = ...,
    seed: int | torch.Tensor | None = ...,
    offset: int | torch.Tensor | None = ...,
    return_valid: Literal[False] = ...,
) -> torch.Tensor: ...


@overload
def top_p_sampling_from_probs(
    probs: torch.Tensor,
    top_p: torch.Tensor | float,
    indices: torch.Tensor | None = ...,
    deterministic: bool = ...,
    generator: torch.Generator | None = ...,
    check_nan: bool = ...,
    seed: int | torch.Tensor | None = ...,
    offset: int | torch.Tensor | None = ...,
    *,
    return_valid: Literal[True],
) -> tuple[torch.Tensor, torch.Tensor]: ...


def top_p_sampling_from_probs(
    probs: torch.Tensor,
    top_p: torch.Tensor | float,
    indices: torch.Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: int | torch.Tensor | None = None,
    offset: int | torch.Tensor | None = None,
    return_valid: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Draws a token for each row, from its best ones up to the one that passes `top_p`.

    Args:
        probs: [rows, vocabulary]. Types other than float32 are converted.
        top_p: A number, or one for each row. With `indices`, one for each sample will also do.
        indices: For each sample, its row. The samples then have this type, and not int32.
        deterministic: Ignored: the same random numbers always give the same samples.
        generator: Supplies new numbers on each call and each replay of a graph. None is PyTorch's.
        check_nan: Raises an error if `probs` holds NaN, which waits for the device.
        seed: With `offset`, it takes the generator's place. Both are numbers, or both are int64
            tensors with one entry, or one for each sample.
        offset: Change it for each call.
        return_valid: Also returns which rows were distributions. The others give token 0.
    """
    if not isinstance(probs, torch.Tensor):
        raise TypeError(f"probs is {type(probs).__name__}; it must be a tensor")
    if probs.dim() != 2:
        raise ValueError(f"probs has shape {list(probs.shape)}; it must be [rows, vocabulary]")
    if check_nan and probs.isnan().any():
        raise ValueError("probs contains NaN")
    if indices is not None:
        if _check("indices", indices, probs.device).dtype not in (torch.int32, torch.int64):
            raise TypeError(f"indices is {indices.dtype}; it must be int32 or int64")
        if isinstance(top_p, torch.Tensor) and top_p.shape == probs.shape[:1]:
            top_p = _check("top_p", top_p, probs.device).index_select(0, indices)
        probs = probs.index_select(0, indices)
    if isinstance(top_p, torch.Tensor):
        top_p = top_p.float().contiguous()

    if seed is not None and offset is not None:
        offset = _offsets(seed, offset, probs)
    elif generator is None:
        offset = torch.randint(2**63 - 1, probs.shape[:1], device=probs.device)
    else:
        offset = torch.randint(2**63 - 1, probs.shape[:1], device=probs.device, generator=generator)
    tokens = ops.sample_top_p(probs.float(), top_p, seed=0, offset=offset)
    samples = tokens.clamp_min(0) if indices is None else tokens.clamp_min(0).to(indices.dtype)
    return (samples, tokens >= 0) if return_valid else samples


@operator("()", writes=("q", "k"))
def _apply_rope_pos_ids(
    plan: Plan,
    q: View,
    k: View,
    pos_ids: View,
    rotary_dim: int | None,
    interleave: bool,
    rope_scale: float,
    rope_theta: float,
) -> None:
    plan.returns()
    tokens = q.expect(("tokens", "heads", "size"))[0]
    if not rope_scale > 0 or not rope_theta > 1:
        raise ValueError("rope_scale must be above 0, and rope_theta above 1")
    plan.call(
        "hx_rope",
        c.hx_rope_args,
        positions=pos_ids.packed("int32", (tokens,)),
        base=rope_theta,
        scaling=SCALINGS["linear"],
        factor=rope_scale,
        **heads_fields(q, k, rotary_dim, interleave),
    )


def apply_rope_pos_ids_inplace(
    q: torch.Tensor,
    k: torch.Tensor,
    pos_ids: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """Rotates q and k in place.

    Args:
        q: [tokens, heads, size].
        k: Likewise, with any number of heads.
        pos_ids: [tokens], int32 or int64.
        rotary_dim: How many leading values of a head turn, if not all.
        interleave: Pairs neighbours, and not the two halves of what turns.
        rope_scale: Divides the positions.
        rope_theta: The base of the frequencies.
    """
    _apply_rope_pos_ids(q, k, narrowed(pos_ids), rotary_dim, interleave, rope_scale, rope_theta)
