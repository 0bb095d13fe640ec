#!/usr/bin/env python3
"""Times the Python package on a GPU: its drop-ins as graph replays, and what a call costs the host.

Replays rotate over more weights than L2 holds. A call's cost is set against the library's functions
alone, called with the same structs; those figures include about 0.3 us of ctypes for each."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from hexpert import Type, flashinfer, ops, vllm
from hexpert._plan import Plan

EXPERTS, TOP_K, ROWS, COLUMNS = 128, 8, 768, 2048
Call = Callable[[], object]


def random_q4_k() -> torch.Tensor:
    blocks = torch.randint(256, (EXPERTS, ROWS, COLUMNS // 256, 144), dtype=torch.uint8)
    blocks[..., :4] = torch.tensor([1e-4, 8e-4], dtype=torch.float16).view(torch.uint8)
    return blocks.flatten(2)


def random_ids(tokens: int) -> torch.Tensor:
    return torch.rand(tokens, EXPERTS).topk(TOP_K).indices.int()


def moe_call(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> Call:
    listed = vllm.moe_align_block_size(ids, vllm.ggml_moe_get_block_size(Type.Q4_K), EXPERTS)
    return functools.partial(vllm.ggml_moe_a8, x, weights, *listed, 12, ROWS, TOP_K, len(x))


def replayed(calls: list[Call]) -> float:
    """Microseconds of the GPU for one of the calls."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(25):
        start = time.perf_counter()
        graph.replay()
        graph.replay()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / (2 * len(calls)))
    return 1e6 * statistics.median(times)


def issued(call: Call, count: int = 50) -> float:
    """Microseconds of the host for a call. The count is too low to fill the driver's queue."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return 1e6 * (time.perf_counter() - start) / count


def library_part(call: Call) -> Call:
    """What a call does in C. Its memory stays in PyTorch's cache, where it may still be written."""
    plans: list[Plan] = []
    run: Any = Plan.run

    def note(plan: Plan, operands: object) -> None:
        plans.append(plan)
        run(plan, operands)

    Plan.run = note  # type: ignore[method-assign, assignment]
    call()
    Plan.run = run  # type: ignore[method-assign]
    (plan,) = plans
    handle = plan.queue.handle

    def bare() -> None:
        for function, args in plan.calls:
            if function(handle, args) != 0:
                raise RuntimeError("the library refused the call")

    return bare


def time_matmuls(layers: list[torch.Tensor]) -> None:
    print(f"GPU, us: Q4_K, {TOP_K} of {EXPERTS} experts, {ROWS} x {COLUMNS}, float16")
    print("tokens  ggml_moe_a8  ggml_moe_a8_vec  moe_align_block_size")
    for tokens in (1, 8, 32, 128, 512, 4096):
        x = torch.randn(tokens, COLUMNS, dtype=torch.float16)
        cases = [(weights, random_ids(tokens)) for weights in layers * 16]
        listed = replayed([moe_call(x, weights, ids) for weights, ids in cases])
        direct = replayed(
            [
                functools.partial(vllm.ggml_moe_a8_vec, x, weights, ids, TOP_K, 12, ROWS, tokens)
                for weights, ids in cases
            ]
        )
        align = replayed(
            [functools.partial(vllm.moe_align_block_size, ids, 4, EXPERTS) for _, ids in cases]
        )
        print(f"{tokens:6} {listed:12.1f} {direct:16.1f} {align:21.1f}")


def time_sampling() -> None:
    print("\nGPU, us: top_p_sampling_from_probs, 0.9 of 151,936")
    for rows in (1, 16, 64, 256, 10000):
        probs, top_p = torch.randn(rows, 151936).softmax(dim=1), torch.full((rows,), 0.9)
        call = functools.partial(flashinfer.top_p_sampling_from_probs, probs, top_p)
        print(f"{rows:6} rows {replayed([call] * (16 if rows < 1000 else 1)):9.1f}")


def sample_calls(layers: list[torch.Tensor]) -> dict[str, Call]:
    half = functools.partial(torch.randn, dtype=torch.float16)
    x, ids, q, k = half(512, COLUMNS), random_ids(512), half(1, 32, 128), half(1, 4, 128)
    token, slots, shares = x[:1], ids[:1], torch.rand(1, TOP_K)
    gate, up = ops.Weights(layers[0], Type.Q4_K), ops.Weights(layers[1], Type.Q4_K)
    experts = ops.Experts(gate, up, ops.Weights(layers[2].view(EXPERTS, COLUMNS, -1), Type.Q4_K))
    dense, query, cache = layers[0][0], q[None], half(1, 1024, 4, 128)
    probs, top_p, position = torch.rand(1, 151936).softmax(dim=1), torch.ones(1), ids[0, :1]
    router, routing = torch.randn(EXPERTS, COLUMNS), ops.Routing(TOP_K)
    return {
        "ggml_moe_a8, 512 tokens": moe_call(x, layers[0], ids),
        "ggml_moe_a8_vec": lambda: vllm.ggml_moe_a8_vec(token, layers[0], slots, 8, 12, ROWS, 1),
        "ggml_mul_mat_vec_a8": lambda: vllm.ggml_mul_mat_vec_a8(dense, token, 12, ROWS),
        "moe_align_block_size": lambda: vllm.moe_align_block_size(ids, 4, EXPERTS),
        "apply_rope_pos_ids_inplace": lambda: flashinfer.apply_rope_pos_ids_inplace(q, k, position),
        "ops.matmul": lambda: ops.matmul(token, gate, slots),
        "ops.moe": lambda: ops.moe(token, experts, slots, shares),
        "ops.moe with its router": lambda: ops.moe(token, experts, router=router, routing=routing),
        "ops.attention": lambda: ops.attention(query, cache, cache),
        "ops.rope": lambda: ops.rope(q, k, position),
        "ops.sample_top_p": lambda: ops.sample_top_p(probs, top_p, seed=1),
    }


def time_calls(calls: dict[str, Call]) -> None:
    print(f"\n{'Host, us':28}  from Python   in C   added")
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
    for _ in range(100):  # in turns, so that a busy moment of the host falls on all alike
        for name, call in calls.items():
            rounds[name].append((issued(call), issued(library_part(call))))
    for name, times in rounds.items():
        whole, bare = map(statistics.median, zip(*times, strict=True))
        print(f"{name:28} {whole:12.1f} {bare:6.1f} {whole - bare:7.1f}")


def time_planning(weights: torch.Tensor) -> None:
    x = torch.randn(500, COLUMNS, dtype=torch.float16, device="cuda")
    ids = random_ids(500).cuda()
    calls = [moe_call(x[:tokens], weights, ids[:tokens]) for tokens in range(400, 500)]
    first = statistics.median(issued(call, 1) for call in calls)
    print(f"{'ggml_moe_a8, a new shape':28} {first:12.1f}")


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__, end="\n\n")
    with torch.device("cuda"):  # this slows every call of PyTorch's, so the host is timed outside
        layers = [random_q4_k() for _ in range(4)]
        time_matmuls(layers)
        time_sampling()
        calls = sample_calls(layers)
    time_calls(calls)
    time_planning(layers[0])


if __name__ == "__main__":
    main()
