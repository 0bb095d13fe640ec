#!/usr/bin/env python3
"""Times a layer of experts on a GPU: `ops.moe` on Q4_K, beside Humming in its own 4-bit format.

Each side goes from float16 input and the same ids to the weighted sum, in graph replays that rotate
over more weights than L2 holds. Only what agrees with a float32 reference is timed. Humming's
figure is that of its quickest schedule. It comes from `pip install humming-kernels==0.1.21.post1`.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from python_calls import COLUMNS, EXPERTS, ROWS, TOP_K, random_ids, random_q4_k, replayed

from hexpert import Type, ops

TOKENS = (8, 32, 128, 512, 4096)
LAYERS = 4
TOLERANCE = 0.08  # operands of 8 bits cost a token up to 0.03, and a lost expert about 0.3


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    slot_weights: torch.Tensor


class Layer(Protocol):
    def matrices(self, expert: int) -> Sequence[torch.Tensor]:
        """Gate, up and down, in float32."""


class Q4KLayer:
    def __init__(self, gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> None:
        self.blocks = (gate, up, down)
        self.experts = ops.Experts(*(ops.Weights(blocks, Type.Q4_K) for blocks in self.blocks))

    def matrices(self, expert: int) -> Sequence[torch.Tensor]:
        return [ops.dequantize(ops.Weights(blocks[expert], Type.Q4_K)) for blocks in self.blocks]

    def run(self, batch: Batch) -> torch.Tensor:
        return ops.moe(batch.x, self.experts, batch.ids, batch.slot_weights)


def random_layer() -> Q4KLayer:
    return Q4KLayer(random_q4_k(), random_q4_k(), random_q4_k().view(EXPERTS, COLUMNS, -1))


def random_batches(tokens: int) -> list[Batch]:
    """Those of one graph, which take the layers in turn. Short calls need more of them to hide the
    cost of launching it."""
    x = torch.randn(tokens, COLUMNS, dtype=torch.float16)
    slot_weights = torch.randn(tokens, TOP_K).softmax(dim=1)
    count = LAYERS * (4 if tokens < 1000 else 1)
    return [Batch(x, random_ids(tokens), slot_weights) for _ in range(count)]


def reference(layer: Layer, batch: Batch) -> torch.Tensor:
    total = torch.zeros_like(batch.x, dtype=torch.float32)
    for expert in sorted(set(batch.ids.flatten().tolist())):
        gate, up, down = layer.matrices(expert)
        tokens, slots = torch.where(batch.ids == expert)
        x = batch.x[tokens].float()
        hidden = torch.nn.functional.silu(x @ gate.T) * (x @ up.T)
        total[tokens] += hidden @ down.T * batch.slot_weights[tokens, slots, None]
    return total


def checked_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative error of the worst token."""
    norm = functools.partial(torch.linalg.vector_norm, dim=1)
    error = float((norm(result.float() - expected) / norm(expected)).max())
    if not error < TOLERANCE:
        raise RuntimeError(f"a token's relative error is {error:.2g}")
    return error


def measure(
    name: str,
    calls: Sequence[Callable[[], torch.Tensor]],
    expected: torch.Tensor,
    timed: bool,
) -> float | None:
    """Prints a line. A failure gives None, and leaves the other cases to be measured."""
    try:
        error = checked_error(calls[0](), expected)
        time = replayed(list(calls)) if timed else 0.0
    except RuntimeError as failure:
        print(f"  {name:48} failed: {failure}", flush=True)
        return None
    print(f"  {name:48} error {error:.4f}" + (f" {time:8.1f} us" if timed else ""), flush=True)
    return time


class Hexpert:
    def __init__(self) -> None:
        with torch.device("cuda"):
            self.layers = [random_layer() for _ in range(LAYERS)]

    def times(self, batches: list[Batch], timed: bool) -> dict[str, float | None]:
        calls = [
            functools.partial(self.layers[i % LAYERS].run, batch) for i, batch in enumerate(batches)
        ]
        expected = reference(self.layers[0], batches[0])
        return {"hexpert, Q4_K": measure("hexpert", calls, expected, timed)}


class Humming:
    def __init__(self) -> None:
        import humming_experts

        self.layers = [humming_experts.Layer() for _ in range(LAYERS)]
        self.layers[0].compile(TOKENS)

    def times(self, batches: list[Batch], timed: bool) -> dict[str, float | None]:
        cases = [(self.layers[i % LAYERS], batch) for i, batch in enumerate(batches)]
        expected = reference(*cases[0])
        passed = []
        for schedule in self.layers[0].schedules(len(batches[0].x)):
            calls = [functools.partial(layer.run, schedule, *batch) for layer, batch in cases]
            time = measure(f"Humming, {schedule.name}", calls, expected, timed)
            if time is not None:
                passed.append((time, schedule))
        if not passed:
            return {"Humming": None}
        best, schedule = min(passed, key=lambda pair: pair[0])
        if not timed:
            return {"Humming": best}
        gemms = [layer.gemms(schedule, batch.x, batch.ids) for layer, batch in cases]
        return {
            "Humming": best,
            "its gate and up GEMM alone": replayed([each.gate_up for each in gemms]),
            "its down GEMM alone": replayed([each.down for each in gemms]),
        }


def print_table(columns: list[dict[str, float | None]]) -> None:
    print(f"\n{'Microseconds; tokens:':28}" + "".join(f"{tokens:9}" for tokens in TOKENS))
    for name in dict.fromkeys(name for column in columns for name in column):
        times = (column.get(name) for column in columns)
        print(f"{name:28}" + "".join("   failed" if t is None else f"{t:9.1f}" for t in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check-only", action="store_true", help="time nothing; this fills Humming's kernel cache"
    )
    timed = not parser.parse_args().check_only
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    print(f"Gate, up and down of {TOP_K} of {EXPERTS} experts, {ROWS} x {COLUMNS}, float16")
    sides: list[Hexpert | Humming] = [Hexpert()]
    if importlib.util.find_spec("humming"):
        print("Humming", importlib.metadata.version("humming-kernels"), flush=True)
        sides.append(Humming())
    else:
        print("Humming (humming-kernels) is not installed, so hexpert is measured alone")
    columns = []
    for tokens in TOKENS:
        print(f"\n{tokens} tokens")
        with torch.device("cuda"):
            batches = random_batches(tokens)
        columns.append({k: v for side in sides for k, v in side.times(batches, timed).items()})
    if timed:
        print_table(columns)
    if any(None in column.values() for column in columns):
        raise SystemExit("a side has no result that passed")


if __name__ == "__main__":
    main()
