"""Tokens against Hugging Face's tokenizers, SentencePiece and llama.cpp."""

import io
import json
import random
import subprocess
import unicodedata

import pytest
import sentencepiece
from texts import CODE, PROSE, SAMPLES
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from vocabularies import (
    BYTE_LEVEL,
    LLAMA3,
    TRAINING,
    gguf_keys,
    save,
    tokenize,
    train_byte_level,
    write_gguf,
    write_pieces,
)

TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI = r"[\p{Han}]+|" + O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/", "")
DEEPSEEK_V3 = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
DIGITS = pre_tokenizers.Digits(individual_digits=True)
WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)


def splits(*patterns):
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]


STEPS = {
    "gpt-2": [WORDS],
    "smollm": [DIGITS, WORDS],
    "llama-bpe": [*splits(LLAMA3), BYTE_LEVEL],
    "dbrx": [pre_tokenizers.Split(Regex(LLAMA3), "removed", invert=True), BYTE_LEVEL],
    "qwen2": [*splits(LLAMA3.replace("{1,3}", "")), BYTE_LEVEL],
    "qwen35": [*splits(QWEN35), BYTE_LEVEL],
    "gpt-4o": [*splits(O200K), BYTE_LEVEL],
    "inkling2": [*splits(O200K), BYTE_LEVEL],
    "minimax-m2": [*splits(O200K), BYTE_LEVEL],
    "kimi-k2": [*splits(KIMI), BYTE_LEVEL],
    "glm4": [*splits(LLAMA3), BYTE_LEVEL],
    "tekken": [*splits(TEKKEN), BYTE_LEVEL],
    "deepseek-coder": [*splits("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", ASIAN), DIGITS, BYTE_LEVEL],
    "deepseek-v3": [*splits(r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+", DEEPSEEK_V3), BYTE_LEVEL],
    # The real one lists the cased letters range by range; on these texts that is the same.
    "deepseek-llm": [
        *splits("[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+"),
        *splits(r"\s+$", ASIAN),
        DIGITS,
        BYTE_LEVEL,
    ],
}


@pytest.fixture(scope="module")
def trained():
    """With some tokens that no merge makes, which only `ignore_merges` can reach."""
    data = json.loads(train_byte_level())
    for word in ["Ġalready", "Ġdaughter", "SELECT"]:
        data["model"]["vocab"].setdefault(word, len(data["model"]["vocab"]))
    return json.dumps(data)


WHOLE_WORDS = ("llama-bpe", "tekken", "gpt-4o", "inkling2", "kimi-k2", "glm4")
WITH_NFC = ("qwen2", "qwen35", "minimax-m2")


def family(trained, name):
    tokenizer = Tokenizer.from_str(trained)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(STEPS[name])
    tokenizer.model.ignore_merges = name in WHOLE_WORDS
    if name in WITH_NFC:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def assert_same_tokens(hexpert, model, tokenizer, texts=SAMPLES):
    for text in texts:
        assert tokenize(hexpert, model, text) == tokenizer.encode(text).ids, repr(text[:40])


@pytest.fixture(scope="module")
def pieces():
    """A SentencePiece model with Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING),
        model_writer=model,
        model_type="bpe",
        vocab_size=1500,
        byte_fallback=True,
        character_coverage=0.99,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture(scope="module")
def pieces_gguf(pieces, tmp_path_factory):
    return write_pieces(tmp_path_factory.mktemp("pieces") / "pieces.gguf", pieces)


def pieces_as_bpe(pieces):
    vocab = {pieces.id_to_piece(i): i for i in range(pieces.vocab_size())}
    cuts = [(token[:at], token[at:]) for token in list(vocab)[259:] for at in range(1, len(token))]
    merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.mark.parametrize("name", STEPS)
def test_gguf_of_each_family(hexpert, trained, tmp_path, name):
    model = write_gguf(tmp_path / "v.gguf", **{**gguf_keys(trained), "pre": name})
    assert_same_tokens(hexpert, model, family(trained, name))


@pytest.mark.parametrize("name", sorted(set(STEPS) - {"deepseek-llm"}))
def test_conversion_recognizes_each_family(hexpert, trained, tmp_path, name):
    tokenizer = family(trained, name)
    assert_same_tokens(hexpert, save(tokenizer, tmp_path), tokenizer, SAMPLES[:2] + SAMPLES[-1:])


def test_settings_that_differ_from_the_family_are_kept(hexpert, trained, tmp_path):
    tokenizer = family(trained, "gpt-2")
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.model.ignore_merges = True
    assert_same_tokens(hexpert, save(tokenizer, tmp_path), tokenizer, PROSE)


def test_sentencepiece_gguf(hexpert, pieces, pieces_gguf):
    for text in SAMPLES:
        assert tokenize(hexpert, pieces_gguf, text) == [1, *pieces.encode(text)], repr(text[:40])
    assert tokenize(hexpert, pieces_gguf, "a", "--no-bos") == pieces.encode("a")


def test_sentencepiece_token_across_words(hexpert, tmp_path):
    model = write_gguf(tmp_path / "v.gguf", model="llama", tokens=["▁", "a", "▁a", "▁a▁a"])
    assert tokenize(hexpert, model, "a a a", "--no-bos") == [3, 2]


@pytest.mark.parametrize("scheme", ["normalizer", "first", "always", "never"])
def test_sentencepiece_conversion(hexpert, pieces, tmp_path, scheme):
    tokenizer = pieces_as_bpe(pieces)
    if scheme == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    texts = [*SAMPLES, "<s>a</s> b<unk></s>"]
    assert_same_tokens(hexpert, save(tokenizer, tmp_path), tokenizer, texts)


def test_gemma_merges_by_its_list(hexpert, pieces, tmp_path):
    """With half of the merges gone, joining any two halves of a token would give other ids."""
    data = json.loads(pieces_as_bpe(pieces).to_str())
    data["model"]["merges"] = data["model"]["merges"][::2]
    tokenizer = Tokenizer.from_str(json.dumps(data))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    assert_same_tokens(hexpert, save(tokenizer, tmp_path), tokenizer, [*SAMPLES, "<s> a</s>b"])

    keys = gguf_keys(tokenizer.to_str()) | {"model": "gemma4", "pre": None, "bos_token_id": 1}
    kinds = [2, 3, 3] + [6] * 256 + [1] * (len(keys["tokens"]) - 259)
    model = write_gguf(tmp_path / "v.gguf", **keys, token_type=kinds)
    assert_same_tokens(hexpert, model, tokenizer, SAMPLES[:2])

    # Published files deny the BOS. Ollama's have another kind, scores, and bytes typed as text.
    denial = {"add_bos_token": False, "token_type": kinds}
    ollama = {"model": "llama", "pre": "gemma4", "scores": [*map(float, range(len(kinds)))]}
    for changes in [denial, denial | ollama | {"token_type": [3] * 3 + [1] * (len(kinds) - 3)}]:
        model = write_gguf(tmp_path / "v.gguf", **(keys | changes))
        assert_same_tokens(hexpert, model, tokenizer, SAMPLES[:2])


def test_pixtral_is_tekken(hexpert, trained, tmp_path):
    model = write_gguf(tmp_path / "v.gguf", **{**gguf_keys(trained), "pre": "pixtral"})
    assert_same_tokens(hexpert, model, family(trained, "tekken"), SAMPLES[:2])


def test_control_tokens_can_stay_text(hexpert, trained, tmp_path):
    tokenizer = family(trained, "qwen2")
    tokenizer.add_special_tokens(["<|end|>", "<|end|>x"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["<think>", "<t", "é é"]])
    text = "<|end|><|end|>x a<|end| <think><thin é é<|end|>"
    model = save(tokenizer, tmp_path)
    assert_same_tokens(hexpert, model, tokenizer, [text])

    tokenizer.encode_special_tokens = True
    as_text = tokenize(hexpert, model, text, "--no-control")
    assert as_text == tokenizer.encode(text).ids
    assert tokenizer.token_to_id("<|end|>") not in as_text
    assert tokenizer.token_to_id("<think>") in as_text


def test_normalization_matches_python(hexpert, trained, tmp_path):
    marks = [chr(c) for c in [*range(0x300, 0x350), 0x5B4, 0x93C, 0xF71, 0xF73, 0x3099, 0x1D165]]
    bases = [*"aeoAαωᾳかक가ǖṩΩ", *map(chr, [0x1100, 0x1161, 0x11A7, 0x11A8, 0xFB2C, 0x1D160])]
    text = "".join(random.Random(2).choices(marks + bases * 4, k=20_000))
    tokenizer = family(trained, "qwen2")
    model = save(tokenizer, tmp_path)
    tokenizer.normalizer = None
    assert (
        tokenize(hexpert, model, text) == tokenizer.encode(unicodedata.normalize("NFC", text)).ids
    )


# Quadratic work on any of these would take minutes, far past the time limit.
LONG = 1 << 18
RUNS = "x".join(
    ["a" * LONG, " " * LONG + "1", "A" * LONG, "\n" * LONG, "a" + "\u0301\u0323" * (LONG // 2)]
)


@pytest.mark.parametrize("name", STEPS)
def test_long_runs(hexpert, trained, tmp_path, name):
    model = write_gguf(tmp_path / "v.gguf", **{**gguf_keys(trained), "pre": name})
    tokenizer = Tokenizer.from_str(trained)
    spelling = "".join(map(tokenizer.id_to_token, tokenize(hexpert, model, RUNS, timeout=60)))
    marks = "\u1ea1" + "\u0323" * (LONG // 2 - 1) + "\u0301" * (LONG // 2)
    expected = RUNS[: -LONG - 1] + marks if name in WITH_NFC else RUNS
    same = spelling == BYTE_LEVEL.pre_tokenize_str(expected)[0][0]
    assert same


def test_long_runs_in_sentencepiece(hexpert, pieces, pieces_gguf):
    same = pieces.decode(tokenize(hexpert, pieces_gguf, RUNS, timeout=60)) == RUNS
    assert same


def test_file_is_read_as_written_less_the_mark(hexpert, trained, tmp_path):
    tokenizer = family(trained, "gpt-2")
    model = save(tokenizer, tmp_path / "mön modèle")
    path = tmp_path / "ça va.txt"
    path.write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    ids = json.loads(hexpert("tokenize", model, "-f", path).stdout)
    assert ids == tokenizer.encode("one\r\ntwo").ids


@pytest.mark.parametrize("arguments", [[], ["m"], ["m", "-p", "a", "-f", "b"]])
def test_bad_usage(hexpert, arguments):
    assert hexpert("tokenize", *arguments, status=2).stdout == ""


def assert_matches_folder(hexpert, folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = " x".join(token.content for token in tokenizer.get_added_tokens_decoder().values())
    assert_same_tokens(hexpert, folder, tokenizer, [*SAMPLES, added, "a\x04\x06\x13b"])


def test_smollm(hexpert, smollm):
    assert_matches_folder(hexpert, smollm)


def test_granite(hexpert, granite):
    assert_matches_folder(hexpert, granite)


def test_gpt2(hexpert, gpt2_tokenizer):
    assert_matches_folder(hexpert, gpt2_tokenizer)


def test_llama_cpp_reads_the_converted_vocabulary(hexpert, smollm, llama_cpp, tmp_path):
    model, prompt = tmp_path / "model.gguf", tmp_path / "prompt.txt"
    hexpert("convert", smollm, model, "--quant", "bf16")
    text = "<|im_start|>" + "\n".join(PROSE + CODE)
    prompt.write_bytes(text.encode())
    command = [llama_cpp / "bin/llama-tokenize", "-m", model, "-f", prompt, "--ids", "--no-escape"]
    theirs = subprocess.run([*command, "--log-disable"], capture_output=True, check=True).stdout
    assert json.loads(theirs) == tokenize(hexpert, model, text)
