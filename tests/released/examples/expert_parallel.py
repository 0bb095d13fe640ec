"""A mixture-of-experts layer whose experts are divided between torch.distributed ranks.

    torchrun --nproc-per-node 2 examples/expert_parallel.py [--device cuda]

Every rank routes all tokens and computes its own experts' share, and an all-reduce adds the shares
up. The weights are random. This has been run on CPUs only, and not on several GPUs."""

import argparse
import os

import torch
import torch.distributed as dist

from hexpert import Type, ops

EXPERTS, TOP_K, WIDTH, HIDDEN, TOKENS = 16, 4, 256, 128, 40


def random_q8_0(rows: int, columns: int, generator: torch.Generator) -> torch.Tensor:
    """A block is a float16 scale and 32 signed bytes."""
    blocks = (rows, columns // 32)
    scales = torch.full((*blocks, 1), 1e-3, dtype=torch.float16).view(torch.uint8)
    codes = torch.randint(256, (*blocks, 32), dtype=torch.uint8, generator=generator)
    return torch.cat([scales, codes], dim=2).flatten(1)


def load_experts(ids: range, device: torch.device) -> ops.Experts:
    """Stands in for slicing a GGUF file's ffn_gate_exps, ffn_up_exps and ffn_down_exps."""
    generators = [torch.Generator().manual_seed(expert) for expert in ids]

    def stack(rows: int, columns: int) -> ops.Weights:
        matrices = [random_q8_0(rows, columns, generator) for generator in generators]
        return ops.Weights(torch.stack(matrices).to(device), Type.Q8_0)

    return ops.Experts(stack(HIDDEN, WIDTH), stack(HIDDEN, WIDTH), stack(WIDTH, HIDDEN))


def load_inputs(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens and the router, which every rank has."""
    generator = torch.Generator().manual_seed(EXPERTS)
    x = torch.randn(TOKENS, WIDTH, generator=generator)
    router = torch.randn(EXPERTS, WIDTH, generator=generator) / WIDTH**0.5
    return x.to(device), router.to(device)


def share_of(rank: int, ranks: int, device: torch.device) -> torch.Tensor:
    own = range(rank, EXPERTS, ranks)
    expert_map = torch.full((EXPERTS,), -1, dtype=torch.int32)
    expert_map[list(own)] = torch.arange(len(own), dtype=torch.int32)
    x, router = load_inputs(device)
    return ops.moe(
        x,
        load_experts(own, device),
        router=router,
        routing=ops.Routing(TOP_K, renormalize=True),
        expert_map=expert_map.to(device),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Shards a layer's experts over ranks.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--init-method", default="env://", help="where the ranks meet")
    parser.add_argument("--output", help="a file in which rank 0 saves the result")
    options = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if ranks > EXPERTS:
        parser.error(f"every rank needs an expert, so use at most {EXPERTS}")

    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    ops.set_num_threads(torch.get_num_threads())  # torchrun keeps the ranks off each other's cores
    backend = "nccl" if options.device == "cuda" else "gloo"
    dist.init_process_group(backend, options.init_method, rank=rank, world_size=ranks)

    result = share_of(rank, ranks, torch.device(options.device))
    dist.all_reduce(result)

    if rank == 0:
        whole = share_of(0, 1, torch.device(options.device))
        print(f"{ranks} ranks differ from one by at most {(result - whole).abs().max():.1e}")
        if options.output:
            torch.save(result.cpu(), options.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
