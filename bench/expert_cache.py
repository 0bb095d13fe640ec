#!/usr/bin/env python3
"""Record a real model's routing over some texts, and print the expert cache's hit rates on it.

It needs torch and transformers, and `make test-programs`. Example:
  bench/expert_cache.py ibm-granite/granite-3.1-1b-a400m-instruct LICENSE src/base/pool.c
"""

import argparse
import subprocess
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BUILT_REPLAYER = Path(__file__).resolve().parents[1] / "build" / "replay_routing"
SHARES = [0.125, 0.25, 0.5, 0.75]


def record(name: str, texts: list[Path], tokens: int) -> tuple[torch.Tensor, int]:
    """The picks, [tokens, layers, top_k], and how many experts a layer has."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    logits: list[torch.Tensor] = []
    for path, module in model.named_modules():
        if path.endswith((".router", "mlp.gate", "moe.gate")):
            weight = next(module.parameters())
            module.register_forward_pre_hook(
                lambda _, inputs, weight=weight: logits.append(inputs[0].flatten(0, -2) @ weight.T)
            )
    picks = []
    for text in texts:
        logits.clear()
        with torch.no_grad():
            model.model(tokenizer(text.read_text(), return_tensors="pt").input_ids[:, :tokens])
        picks.append(torch.stack(logits, 1).topk(model.config.num_experts_per_tok).indices)
    return torch.cat(picks), logits[0].shape[-1]


def best_fixed_rate(picks: torch.Tensor, experts: int, slots: int) -> float:
    """The hit rate of the placement that one would choose with hindsight, and never change."""
    numbers = picks + experts * torch.arange(picks.shape[1])[:, None]
    counts = numbers.flatten().bincount(minlength=experts * picks.shape[1])
    return float(counts.topk(slots).values.sum() / counts.sum())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a folder, or owner/name on Hugging Face")
    parser.add_argument("texts", type=Path, nargs="+", help="files, read one after another")
    parser.add_argument("--tokens", type=int, default=1024, help="of each file (default 1024)")
    parser.add_argument("--replayer", default=BUILT_REPLAYER, help="default: build/replay_routing")
    options = parser.parse_args()

    picks, experts = record(options.model, options.texts, options.tokens)
    tokens, layers, top_k = picks.shape
    print(f"{tokens:,} tokens, each picking {top_k} of {experts} experts in {layers} layers:\n")
    print("| Experts in VRAM | Hit rate | Best fixed placement | Promotions for each miss |")
    print("|---|---|---|---|")
    for share in SHARES:
        slots = int(share * layers * experts)
        command = [str(word) for word in (options.replayer, layers, experts, top_k, slots)]
        report = subprocess.check_output(command, input=picks.int().numpy().tobytes())
        total, misses, promotions = map(int, report.split())
        rates = f"{1 - misses / total:.1%} | {best_fixed_rate(picks, experts, slots):.1%}"
        print(f"| {share:.1%} | {rates} | {promotions / misses:.3f} |")


if __name__ == "__main__":
    main()
