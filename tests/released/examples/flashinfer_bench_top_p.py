"""A solution to FlashInfer-Bench's definition top_p_sampling_from_probs_v151936.

Its entry point is `run`, which returns its result. As a script, it samples a few random rows."""

import torch

from hexpert.flashinfer import top_p_sampling_from_probs

VOCABULARY = 151936


def run(probs: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Takes float32 [batch_size, 151936] and [batch_size], and gives int64 [batch_size].

    The rows are read where they lie, so 10,000 of them (6 GB) need no second copy."""
    return top_p_sampling_from_probs(probs, top_p).to(torch.int64)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits = 4 * torch.randn(8, VOCABULARY, device=device)
    print(run(logits.softmax(dim=1), torch.full((8,), 0.9, device=device)).tolist())
