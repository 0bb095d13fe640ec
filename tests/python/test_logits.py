"""Each architecture against transformers, on the device that HEXPERT_DEVICE names (default cpu).

These tests need no network, and no package beyond torch, transformers, tokenizers and numpy.
"""

import functools
import json
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_models
import torch
from tiny_models import DEVICE, MODELS, assert_mostly_under, hexpert_logits, row_errors

TOKENS = 150  # over two pages, and past the original context of the scaled models
# The cache rounds keys and values to F16, whose relative step is 2^-10. CUDA also multiplies on
# tensor cores, which rounds both factors likewise.
TOLERANCE = 1e-3 if DEVICE == "cpu" else 4e-3


@pytest.fixture(scope="module")
def tiny(hexpert, tmp_path_factory):
    @functools.cache
    def prepare(name):
        folder = tmp_path_factory.mktemp(name)
        model = tiny_models.build(name, folder)
        ids = tiny_models.clear_cut_ids(model, TOKENS)

        @functools.cache
        def path(quant="f32"):
            hexpert("convert", folder, folder / f"{quant}.gguf", "--quant", quant)
            return folder / f"{quant}.gguf"

        def logits(*options, quant="f32"):
            return hexpert_logits(hexpert, path(quant), ids, folder / "logits.npy", *options)

        expected = tiny_models.logits_of(model, ids)
        return SimpleNamespace(model=model, ids=ids, path=path, logits=logits, expected=expected)

    return prepare


@pytest.mark.parametrize("batch", [TOKENS, 37, 1])
@pytest.mark.parametrize("name", MODELS)
def test_f32_logits_match_transformers(tiny, name, batch):
    case = tiny(name)
    assert row_errors(case.logits("--batch", batch), case.expected).max() < TOLERANCE


@pytest.mark.parametrize("batch", [TOKENS, 1])
@pytest.mark.parametrize(("cache", "limit"), [("q8_0", 0.03), ("q4_0", 0.4)])
@pytest.mark.parametrize("name", ["qwen3", "granitemoe"])
def test_quantized_caches_stay_close(tiny, name, cache, limit, batch):
    case = tiny(name)
    errors = row_errors(case.logits("--kv", cache, "--batch", batch), case.expected)
    assert np.median(errors) > limit / 30
    assert_mostly_under(errors, limit)


@pytest.mark.parametrize("batch", [TOKENS, 1])
@pytest.mark.parametrize(("quant", "limit"), [("f16", 0.004), ("bf16", 0.03), ("q8_0", 0.06)])
def test_narrower_weights_stay_close(tiny, quant, limit, batch):
    case = tiny("qwen3moe")
    errors = row_errors(case.logits("--batch", batch, quant=quant), case.expected)
    assert_mostly_under(errors, limit, tail=3 if quant == "q8_0" else 1.5)


@pytest.mark.parametrize("batch", [TOKENS, 1])
@pytest.mark.parametrize("quant", ["f32", "q4_k_m"])
def test_bits_depend_on_neither_run_nor_threads_nor_graphs(tiny, quant, batch):
    case = tiny("qwen3moe")
    first = case.logits("--batch", batch, "-t", 1, quant=quant)
    assert np.isfinite(first).all()
    for options in [("-t", 1), ("-t", 2), ("-t", 3), ("-t", 7), ("--no-graphs",)]:
        assert case.logits("--batch", batch, *options, quant=quant).tobytes() == first.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_exact_bits_do_not_depend_on_the_batch(tiny, name):
    whole, *cut = (
        tiny(name).logits("--exact", "--batch", n, quant="q8_0") for n in (TOKENS, 37, 1)
    )
    assert np.isfinite(whole).all()
    assert all(logits.tobytes() == whole.tobytes() for logits in cut)


# ---- Experts in RAM. Without a GPU, a fake one runs the engine's side of it. ----

WITH_EXPERTS = [name for name, (_, keys) in MODELS.items() if any("expert" in key for key in keys)]
NEVER = 1000
PLACEMENTS = {  # the share of experts on the GPU, the step that streams, and the size of the steps
    "cpu-decode": (0, NEVER, 1),
    "cpu-streamed": (0, 2, 37),
    "moving-batches": (0.4, NEVER, 7),
    "fetched-decode": (0.3, NEVER, 1, "fetch"),
    "fetched-pairs": (0, NEVER, 2, "fetch"),
    "cached-streamed": (0.3, 3, 37),
    "shared": (0.3, 3, 7, "share"),
}


def placed_logits(hexpert, case, quant, share, stream_from, chunk, *options):
    gpu = "cuda" if DEVICE == "cuda" else "eager" if share else "fake"
    driver = hexpert.path.with_name("placement_driver")
    command = [str(w) for w in (driver, case.path(quant), gpu, share, stream_from, chunk, *options)]
    done = subprocess.run(command, input=np.int32(case.ids).tobytes(), capture_output=True)
    assert done.returncode == 0, done.stderr
    in_ram, on_gpu, picks, hits, cancellations = map(int, done.stderr.split())
    assert (cancellations > 0) == ("cancel" in options)
    assert int(share * in_ram) <= on_gpu < in_ram
    if stream_from == NEVER:
        assert (hits > 0) == (share > 0) and hits < picks
    else:
        assert picks < TOKENS  # only the last, short step is handed off
    return np.frombuffer(done.stdout, np.float32).reshape(TOKENS, -1)


@pytest.mark.slow
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_logits_match_transformers_in_every_placement(hexpert, tiny, name, placement):
    logits = placed_logits(hexpert, tiny(name), "f32", *PLACEMENTS[placement])
    assert row_errors(logits, tiny(name).expected).max() < TOLERANCE


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_layers_of_different_formats_agree_in_every_placement(hexpert, tiny, placement):
    """Each device rounds activations in its own way, so this compares their errors."""
    case = tiny("qwen3moe")
    placed = placed_logits(hexpert, case, "q4_k_m", *PLACEMENTS[placement])
    whole = case.logits(quant="q4_k_m")
    assert_mostly_under(row_errors(placed, whole), np.median(row_errors(whole, case.expected)) / 3)


@pytest.mark.parametrize(("stream_from", "chunk"), [(NEVER, 1), (3, 4)])
def test_steps_with_experts_in_ram_can_be_cancelled_and_repeated(hexpert, tiny, stream_from, chunk):
    logits = placed_logits(hexpert, tiny("qwen3moe"), "f32", 0.3, stream_from, chunk, "cancel")
    assert row_errors(logits, tiny("qwen3moe").expected).max() < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_exact_bits_hold_with_experts_in_ram(hexpert, tiny, name):
    cut, single = (
        placed_logits(hexpert, tiny(name), "q8_0", 0.4, NEVER, n, "exact") for n in (37, 1)
    )
    assert np.isfinite(cut).all()
    assert cut.tobytes() == single.tobytes()


def greedy_continuation(model, ids, count):
    """Stops early where the two best tokens are so close that rounding may pick either."""
    added = []
    while len(added) < count:
        logits = tiny_models.logits_of(model, ids + added)[-1]
        second, best = np.sort(logits)[-2:]
        if best - second < 0.02 or logits.argmax() == tiny_models.EOS_ID:
            break
        added.append(int(logits.argmax()))
    return added


@pytest.mark.parametrize("batch", [512, 5])
@pytest.mark.parametrize("prompt", ["a b c", "Größe 日本"])
def test_greedy_text_matches_transformers(hexpert, tiny, prompt, batch):
    case, tokenizer = tiny("qwen3"), tiny_models.make_tokenizer()
    added = greedy_continuation(case.model, tokenizer.encode(prompt), 40)
    assert len(added) >= 8
    options = ["-n", len(added), "--temp", 0, "--batch", batch, "--device", DEVICE]
    result = hexpert("complete", case.path(), "-p", prompt, *options, text=False)
    expected = tokenizer.backend_tokenizer.decode(added, skip_special_tokens=True)
    assert result.stdout.decode() == expected + "\n"


@pytest.mark.parametrize("batch", [512, 23])
def test_perplexity_scores_the_second_half_of_each_window(hexpert, tiny, tmp_path, batch):
    case, window = tiny("qwen2"), 160
    text = " ".join(f"item {i * i} is the last one." for i in range(25))
    (tmp_path / "text").write_text(text)
    ids = tiny_models.make_tokenizer().encode(text)
    losses = []
    for start in range(0, len(ids) - window + 1, window):
        chunk = [tiny_models.BOS_ID, *ids[start + 1 : start + window]]
        scores = torch.tensor(tiny_models.logits_of(case.model, chunk)).log_softmax(-1)
        losses += [-scores[i, chunk[i + 1]].item() for i in range(window // 2, window - 1)]
    assert len(losses) > window // 2
    options = ["--ctx", window, "--batch", batch, "--device", DEVICE]
    result = hexpert("perplexity", case.path(), "-f", tmp_path / "text", *options)
    assert float(result.stdout) == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)


def test_bench_runs_every_case(hexpert, tiny):
    options = ["-p", "70,3", "-n", 4, "-d", "0,65", "--parallel", "1,3", "-r", 2, "--json"]
    report = json.loads(
        hexpert("bench", tiny("mixtral").path(), *options, "--device", DEVICE).stdout
    )
    kinds = [("prefill", 70, 1), ("prefill", 3, 1), ("decode", 4, 1), ("decode", 4, 3)]
    cases = report["cases"]
    assert [(c["depth"], c["phase"], c["tokens"], c["parallel"]) for c in cases] == [
        (depth, *kind) for depth in (0, 65) for kind in kinds
    ]
    assert report["prefill_tok_s"] == cases[0]["tok_s"] > 0
    assert report["decode_tok_s"] == cases[2]["tok_s"] > 0

    # All but the embedding table and half of the experts, and on average 67.5 tokens of cache.
    sizes = {name: 4 * value.numel() for name, value in tiny("mixtral").model.named_parameters()}
    weights = sum(size / (1 + ("experts" in n)) for n, size in sizes.items() if "embed" not in n)
    assert cases[6]["bytes_per_token"] == pytest.approx(weights + 67.5 * 2 * 2 * 64 * 2, rel=1e-6)
