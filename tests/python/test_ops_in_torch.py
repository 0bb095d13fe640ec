"""The operators as citizens of PyTorch: tracing, compiling, graphs, streams, threads and forks."""

import concurrent.futures
import functools
import multiprocessing
import os
import runpy
import subprocess
import sys

import operator_references as reference
import pytest
import torch
from conftest import PYTHON_ENVIRONMENT, ROOT
from operator_references import (
    DEVICE,
    ROUNDING,
    assert_near,
    integers,
    needs_gpu,
    randn,
    random_experts,
    seeded,  # noqa: F401
)
from torch.utils._python_dispatch import TorchDispatchMode

from hexpert import Type, flashinfer, ops, vllm

pytestmark = pytest.mark.slow

# Inductor takes half a minute to start its C++ compiler, so on the CPU it is left to a flag.
BACKEND = os.environ.get("HEXPERT_COMPILE_BACKEND", "inductor" if DEVICE == "cuda" else "aot_eager")


class Block:
    """Uses every operator. Whatever lies between them is exact, so compiling changes no bit."""

    def __init__(self):
        self.experts = random_experts(["Q4_K", "Q8_0", "Q4_0"], (8,), 256, 64)[0]
        self.shared = random_experts(["F16"] * 3, (), 256, 32)[0]
        self.router, self.map = randn(8, 256) / 16, integers([3, -1, 0, 1, 2, 7, -1, 5])
        self.pages = torch.zeros(1, 128, 1, 68, dtype=torch.uint8, device=DEVICE)

    def __call__(self, x, positions):
        tokens, (W, kind, _) = x.shape[0], self.experts.gate
        routing = ops.Routing(2, renormalize=True)
        ids, shares = ops.route(ops.matmul(x, self.router, dtype=torch.float32), routing)
        options = {"shared": self.shared, "expert_map": self.map}
        qkv = ops.moe(x, self.experts, router=self.router, routing=routing, **options)
        q, k = qkv.view(tokens, 4, 64)[:, :3], qkv.view(tokens, 4, 64)[:, 3:]
        flashinfer.apply_rope_pos_ids_inplace(q, k, positions.long())
        cache = ops.CacheWrite(positions, self.pages, type=Type.Q8_0)
        ops.rope(q, k, positions, scaling=ops.Scaling("yarn", 2.0, 64), cache=cache)
        keys = self.pages[:, :tokens]
        parts, lse = ops.attention(q[None], keys, keys, cache_type=Type.Q8_0, return_lse=True)
        listed = vllm.moe_align_block_size(ids, vllm.ggml_moe_get_block_size(kind), 8, self.map)
        summed = torch.empty(tokens, 64, dtype=x.dtype, device=x.device)
        vllm.moe_sum(vllm.ggml_mul_mat_a8(W[0], x, kind, 64)[:, None], summed)
        return [
            qkv,
            summed,
            ops.moe(x, self.experts, ids, shares),
            *ops.merge_attention(parts, lse),
            ops.dequantize(ops.Weights(W[0], kind), ids),
            ops.sample_logits(shares, top_k=2, seed=2**64 - 1, offset=tokens),
            flashinfer.top_p_sampling_from_probs(shares, 0.9, seed=5, offset=6),
            vllm.ggml_moe_a8(x, W, *listed, kind, 64, 2, tokens),
            vllm.ggml_moe_a8_vec(x, W, ids, 2, kind, 64, tokens),
            vllm.ggml_dequantize(W[1], kind, 64, 256, torch.bfloat16),
        ]


def inputs(tokens):
    return randn(tokens, 256, dtype=torch.float16), integers(range(tokens))


def assert_same(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "hexpert":
            self.calls[operator.name()] = (operator, args)
        return operator(*args, **(kwargs or {}))


def test_every_registered_operator_passes_opcheck():
    with Recorder() as recorder:
        Block()(*inputs(5))
    names = torch._C._dispatch_get_all_op_names()
    assert set(recorder.calls) == {name for name in names if name.startswith("hexpert::")}
    for operator, args in recorder.calls.values():
        torch.library.opcheck(operator, args)


def test_compiling_gives_one_graph_for_any_number_of_tokens():
    block = Block()
    compiled = torch.compile(block.__call__, backend=BACKEND, fullgraph=True)
    for tokens in (9, 21, 70):
        x, positions = inputs(tokens)
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(positions, 0)
        with torch.compiler.set_stance("default" if tokens == 9 else "fail_on_recompile"):
            results = compiled(x, positions)
        assert_same(results, block(x, positions))


def unseeded(probs):
    top_p = flashinfer.top_p_sampling_from_probs
    return torch.stack([top_p(probs, 1.0), top_p(probs, 1.0), ops.sample_top_p(probs, 1.0)])


def flat_rows():
    return torch.full((20, 1000), 1e-3, device=DEVICE)


def test_compiled_sampling_draws_afresh():
    compiled = torch.compile(unseeded, backend=BACKEND, fullgraph=True)
    assert len(torch.cat([compiled(flat_rows()) for _ in range(2)]).unique(dim=0)) == 6


def test_meta_tensors_and_autograd():
    x = torch.empty(3, 32, device="meta")
    assert ops.matmul(x, x).shape == (3, 3)
    q = randn(2, 1, 8).requires_grad_().exp()
    assert not ops.matmul(q, q[0]).requires_grad
    ops.rope(q, positions=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        q.sum().backward()
    with torch.inference_mode():
        ops.rope(randn(2, 1, 8))


@pytest.mark.parametrize("guarded", [True, False])
def test_calls_that_differ_in_one_way_never_share_a_plan(guarded, monkeypatch):
    """The calls take turns, so that each meets the recent plans of the others."""
    if not guarded:
        monkeypatch.setattr("hexpert._torch.TensorGuards", None)
    x, weights, bias = randn(6, 64), randn(8, 32), randn(8)
    layouts = [x[:3, :32], x[:3, :32].contiguous(), x[::2, :32], x[:2, :32], x[:3, :32].half()]
    cases = [(rows, added) for rows in layouts for added in (None, bias)]
    for mode in (torch.no_grad, torch.inference_mode):
        for rows, added in cases + cases[::-1]:
            with mode():
                result = ops.matmul(rows, ops.Weights(weights, bias=added), dtype=torch.float32)
            assert_near(result, rows.float() @ weights.T + (0 if added is None else added), 1e-5)
    with pytest.raises(TypeError, match="weights.bias is ndarray"):
        ops.matmul(x[:3, :32], ops.Weights(weights, bias=bias.cpu().numpy()), dtype=torch.float32)


def test_a_tensor_may_come_twice():
    x, other = randn(2, 4, 32)
    for weights in (x, x, other, other[:3], x):
        assert_near(ops.matmul(x, weights), x @ weights.T, 1e-5)


def captured(function, *arguments):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, function(*arguments)


@needs_gpu
def test_graphs_replay_on_new_inputs_after_larger_calls():
    block = Block()
    cases = [(given := inputs(tokens), *captured(block, *given)) for tokens in (1, 12, 100)]
    ops.moe(inputs(9000)[0], block.experts, router=block.router, routing=ops.Routing(4))
    torch.cuda.empty_cache()
    bystander = torch.full((1 << 26,), 7, dtype=torch.uint8, device=DEVICE)
    for (x, positions), graph, results in cases * 2:
        x.copy_(inputs(len(x))[0])
        graph.replay()
        assert_same(results, block(x, positions))
    assert (bystander == 7).all()


@needs_gpu
def test_each_replay_draws_afresh():
    probs = flat_rows()
    graph, tokens = captured(unseeded, probs)
    draws = []
    for _ in range(3):
        graph.replay()
        draws.append(tokens.clone())
    assert len(torch.cat(draws).unique(dim=0)) == 9


@needs_gpu
def test_compiling_with_graphs():
    experts, router = Block().experts, randn(8, 256)

    def layer(x):
        return ops.moe(x + x, experts, router=router, routing=ops.Routing(2))

    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = inputs(40)[0]
        assert_same([compiled(x)], [layer(x)])


@needs_gpu
def test_the_first_call_of_a_process_may_be_captured():
    script = """
import torch
from hexpert import ops
x, graph = torch.ones(70, 64, device="cuda").half(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = ops.matmul(x, x)
graph.replay()
assert (y == 64).all()"""
    subprocess.run([sys.executable, "-c", script], env=PYTHON_ENVIRONMENT, check=True, timeout=300)


@needs_gpu
def test_work_goes_to_the_current_stream():
    x, weights = torch.zeros(70, 64, device=DEVICE), torch.ones(8, 64, device=DEVICE)
    ops.matmul(x, weights)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x += 1
        assert (ops.matmul(x, weights) == 64).all()


def test_threads_share_plans_and_on_a_gpu_have_their_own_streams():
    block = Block()
    cases = [inputs(60)[0] for _ in range(4)]

    def layer(x):
        return ops.moe(x, block.experts, router=block.router, routing=ops.Routing(2))

    def repeat(x):
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE == "cuda" else None):
            return torch.stack([layer(x) for _ in range(50)]).cpu()

    expected = [layer(x).cpu().expand(50, -1, -1) for x in cases]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(pool.map(repeat, cases), expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_thread_counts_and_a_forked_child_give_the_same_bits():
    x, weights = randn(200, 256).cpu().numpy(), randn(512, 256).cpu().numpy()
    expected = ops.matmul(x, weights)
    try:
        ops.set_num_threads(3)
        assert (ops.matmul(x, weights) == expected).all()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert (pool.apply_async(ops.matmul, (x, weights)).get(60) == expected).all()
        with pytest.raises(ValueError, match="threads"):
            ops.set_num_threads(5000)
    finally:
        ops.set_num_threads(0)


def run_as_rank(path, arguments, rank, ranks):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    sys.argv[1:] = arguments
    runpy.run_path(path, run_name="__main__")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_expert_parallel_example_matches_one_process(ranks, tmp_path):
    """The ranks are forked, which saves each the seconds that importing PyTorch takes."""
    path, output = str(ROOT / "examples/expert_parallel.py"), tmp_path / "result.pt"
    arguments = ["--output", str(output), "--init-method", (tmp_path / "store").as_uri()]
    fork = functools.partial(multiprocessing.get_context("fork").Process, daemon=True)
    processes = [fork(target=run_as_rank, args=(path, arguments, i, ranks)) for i in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * ranks

    example, cpu = runpy.run_path(path), torch.device("cpu")
    x, router = example["load_inputs"](cpu)
    experts = example["load_experts"](range(example["EXPERTS"]), cpu)
    ids, shares = ops.route(x @ router.T, ops.Routing(example["TOP_K"], renormalize=True))
    assert_near(torch.load(output), ops.moe(x, experts, ids, shares), 1e-5)
    values = [ops.dequantize(part).double() for part in experts]
    assert_near(torch.load(output), reference.moe(x, values, ids, shares), 3 * ROUNDING["8 bits"])
