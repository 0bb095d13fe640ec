"""Humming's side of experts.py: a layer made of its two GEMMs and its SwiGLU kernel.

Humming leaves grouping and the weighted sum to its caller, so each is one small kernel here."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.ops import process_input
from humming.tune import get_heuristics_config
from python_calls import COLUMNS, EXPERTS, ROWS, TOP_K

from hexpert import vllm

GROUP = 32  # weights to a scale
INDEXED, CONTIGUOUS = "indexed", "grouped_contiguous"
Tuning = dict[str, Any]


@triton.jit  # type: ignore[untyped-decorator]
def _sort_slots(
    ids: tl.tensor, starts: tl.tensor, rows: tl.tensor, SLOTS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    expert = tl.program_id(0)
    lanes = tl.arange(0, CHUNK)
    earlier = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, SLOTS, CHUNK):
        earlier += (tl.load(ids + first + lanes) < expert).to(tl.int32)
    row = tl.sum(earlier, 0)
    tl.store(starts + expert, row)
    for first in range(0, SLOTS, CHUNK):
        is_own = tl.load(ids + first + lanes) == expert
        ones = is_own.to(tl.int32)
        tl.store(rows + first + lanes, row + tl.cumsum(ones, 0) - 1, mask=is_own)
        row += tl.sum(ones, 0)


def sort_slots(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each expert's first row, and each slot's row. The number of slots is a power of two."""
    starts, rows = ids.new_empty(EXPERTS + 1), torch.empty_like(ids)
    chunk = min(ids.numel(), 8192)
    warps = max(1, min(chunk // 128, 16))
    _sort_slots[(EXPERTS + 1,)](ids, starts, rows, ids.numel(), chunk, num_warps=warps)
    return starts, rows


@triton.jit  # type: ignore[untyped-decorator]
def _weighted_sum(
    y: tl.tensor,
    rows: tl.tensor,
    slot_weights: tl.tensor,
    total: tl.tensor,
    SORTED: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    token = tl.program_id(1)
    columns = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    sums = tl.zeros((CHUNK,), tl.float32)
    for k in tl.static_range(K):
        slot = token * K + k
        row = slot
        if SORTED:
            row = tl.load(rows + slot)
        sums += tl.load(slot_weights + slot) * tl.load(y + row * WIDTH + columns).to(tl.float32)
    tl.store(total + token * WIDTH + columns, sums.to(tl.float16))


def weighted_sum(
    y: torch.Tensor, rows: torch.Tensor | None, slot_weights: torch.Tensor
) -> torch.Tensor:
    total, chunk = y.new_empty(len(slot_weights), COLUMNS), 1024
    grid = (COLUMNS // chunk, len(total))
    _weighted_sum[grid](y, rows, slot_weights, total, rows is not None, TOP_K, COLUMNS, chunk)
    return total


def scatter(x: torch.Tensor, rows: torch.Tensor, pdl: bool) -> torch.Tensor:
    result: torch.Tensor = process_input(x, layout="scatter", scatter_idx=rows, use_pdl=pdl)[0]
    return result


def swiglu(gate_up: torch.Tensor, pdl: bool) -> torch.Tensor:
    formula = "__fdividef(a, 1.0f + __expf(-a)) * b"
    result: torch.Tensor = process_input(
        gate_up, activation_type="binary_split", activation_impl=formula, use_pdl=pdl
    )[0]
    return result


class Matrices:
    """One for each expert, of random 4-bit weights."""

    def __init__(self, rows: int, columns: int) -> None:
        shape = (EXPERTS, rows, columns // 2)
        self.codes = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
        self.scales = self.codes.new_empty(EXPERTS, rows, columns // GROUP, dtype=torch.float16)
        self.scales.uniform_(0.003, 0.009)
        self.gemm = HummingLayer(
            shape_n=rows,
            shape_k=columns,
            weight_config={"dtype": "uint4", "group_size": GROUP},
            num_experts=EXPERTS,
            torch_dtype=torch.float16,
        ).cuda()
        tensors = {"weight": self.codes.view(torch.int32), "weight_scale": self.scales}
        self.gemm.load_from_tensors(tensors)
        self.gemm.transform()

    def decoded(self, expert: int) -> torch.Tensor:
        codes = self.codes[expert]
        levels = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1).float() - 8
        return levels * self.scales[expert].float().repeat_interleave(GROUP, dim=1)

    def tuning(self, layout: str, tokens: int, pdl: bool) -> Tuning:
        config = self.gemm.humming_config
        chosen = get_heuristics_config(config, shape_m=tokens * TOP_K, gemm_type=layout)
        return {**chosen, "use_pdl": pdl}

    def compile(self, layout: str, tunings: Iterable[Tuning]) -> None:
        ranges = json.dumps([[0, 0, tuning] for tuning in tunings])
        compute = json.dumps({"gemm_type": layout})
        HummingKernel.prepare_kernels(self.gemm.humming_config.to_str(), compute, ranges)

    def call(
        self, x: torch.Tensor, layout: str, tuning: Tuning, **routing: object
    ) -> Callable[[], torch.Tensor]:
        compute = {"gemm_type": layout}
        return functools.partial(
            self.gemm, x, compute_config=compute, tuning_config=tuning, **routing
        )


class Schedule(NamedTuple):
    name: str
    layout: str
    pdl: bool
    """Programmatic dependent launch, which Humming's heuristics leave off."""
    gate_up: Tuning
    down: Tuning


class Gemms(NamedTuple):
    gate_up: Callable[[], torch.Tensor]
    down: Callable[[], torch.Tensor]
    rows: torch.Tensor | None
    """Where each slot is in their results, unless slots are in order."""


def block_rows(tuning: Tuning) -> int:
    return int(tuning["block_shape"][0])


def listed(ids: torch.Tensor, tuning: Tuning) -> dict[str, torch.Tensor]:
    lists = vllm.moe_align_block_size(ids, block_rows(tuning), EXPERTS)
    return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), lists, strict=True))


class Layer:
    def __init__(self) -> None:
        self.gate_up, self.down = Matrices(2 * ROWS, COLUMNS), Matrices(COLUMNS, ROWS)

    def matrices(self, expert: int) -> Sequence[torch.Tensor]:
        return [*self.gate_up.decoded(expert).chunk(2), self.down.decoded(expert)]

    def schedules(self, tokens: int) -> list[Schedule]:
        found = []
        for layout, pdl in itertools.product((INDEXED, CONTIGUOUS), (False, True)):
            name = layout + ", PDL" * pdl
            gate_up, down = (m.tuning(layout, tokens, pdl) for m in (self.gate_up, self.down))
            found.append(Schedule(name, layout, pdl, gate_up, down))
            if layout == INDEXED and block_rows(gate_up) != block_rows(down):
                found.append(Schedule(f"{name}, one list for both", layout, pdl, gate_up, gate_up))
        return found

    def compile(self, token_counts: Sequence[int]) -> None:
        """Side by side, which is quicker than on first use. A failure recurs at that use."""
        schedules = [schedule for tokens in token_counts for schedule in self.schedules(tokens)]
        with ThreadPoolExecutor() as pool:
            for layout in (INDEXED, CONTIGUOUS):
                own = [schedule for schedule in schedules if schedule.layout == layout]
                pool.submit(self.gate_up.compile, layout, [schedule.gate_up for schedule in own])
                pool.submit(self.down.compile, layout, [schedule.down for schedule in own])
            zeros = self.down.scales.new_zeros
            for pdl in (False, True):
                pool.submit(scatter, zeros(1, COLUMNS), zeros(1, TOP_K).int(), pdl)
                pool.submit(swiglu, zeros(1, 2 * ROWS), pdl)
            for tokens in token_counts:
                sort_slots(zeros(tokens, TOP_K).int())

    def gemms(self, schedule: Schedule, x: torch.Tensor, ids: torch.Tensor) -> Gemms:
        """Runs the layer as far as the input of down."""
        layout, rows = schedule.layout, None
        if layout == INDEXED:
            routing = listed(ids, schedule.gate_up)
            gate_up = self.gate_up.call(x, layout, schedule.gate_up, top_k=TOP_K, **routing)
            if block_rows(schedule.down) != block_rows(schedule.gate_up):
                routing = listed(ids, schedule.down)
        else:
            starts, rows = sort_slots(ids)
            routing = {"expert_layout": starts}
            x = scatter(x, rows, schedule.pdl)
            gate_up = self.gate_up.call(x, layout, schedule.gate_up, **routing)
        hidden = swiglu(gate_up(), schedule.pdl)
        return Gemms(gate_up, self.down.call(hidden, layout, schedule.down, **routing), rows)

    def run(
        self, schedule: Schedule, x: torch.Tensor, ids: torch.Tensor, slot_weights: torch.Tensor
    ) -> torch.Tensor:
        gemms = self.gemms(schedule, x, ids)
        return weighted_sum(gemms.down(), gemms.rows, slot_weights)
