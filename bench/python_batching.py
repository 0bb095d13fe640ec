#!/usr/bin/env python3
"""Times a list of prompts given to `Model.generate` against the same prompts one by one."""

import argparse
import time

import hexpert


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    prompts = [f"Chapter {number}. It was" for number in range(options.prompts)]
    with hexpert.Model(options.model, device=options.device, context=1024, exact=True) as model:

        def timed(batches: list[list[str]]) -> tuple[float, list[str]]:
            start = time.perf_counter()
            texts = [
                "".join(reply)
                for batch in batches
                for reply in model.generate(batch, max_tokens=options.tokens, temperature=0)
            ]
            return time.perf_counter() - start, texts

        timed([prompts])  # brings the weights into memory
        for _ in range(options.rounds):
            alone, expected = timed([[prompt] for prompt in prompts])
            together, texts = timed([prompts])
            print(
                f"one by one {alone:.2f} s, at once {together:.2f} s: {alone / together:.2f} times"
                f" as fast, with {'the same' if texts == expected else 'OTHER'} texts"
            )


if __name__ == "__main__":
    main()
