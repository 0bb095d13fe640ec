"""Small tokenizers for the tests, and ways to hand them to hexpert."""

import json

import gguf
from texts import CODE, PROSE, jumble
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

TRAINING = (PROSE + CODE) * 3 + [jumble(seed, 30) for seed in range(100, 1600)]
BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# For str.translate: the bytes that byte-level BPE does not spell as their Latin-1 character.
UNPRINTABLE = sorted(set(range(256)) - set(map(ord, pre_tokenizers.ByteLevel.alphabet())))
BYTE_SPELLINGS = {byte: 256 + index for index, byte in enumerate(UNPRINTABLE)}


def train_byte_level():
    """Its merges cross the bounds of words, so a cut in the wrong place changes the tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = BYTE_LEVEL
    trainer = trainers.BpeTrainer(
        vocab_size=4000,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=12,
        show_progress=False,
    )
    tokenizer.train_from_iterator(TRAINING, trainer)
    return tokenizer.to_str()


def save(tokenizer, folder, **settings):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_gguf(path, **keys):
    """A vocabulary-only file, from the gguf package. The keys are those under tokenizer.ggml."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def write_pieces(path, pieces):
    """The same for a SentencePiece model."""
    ids = range(pieces.vocab_size())
    kinds = {2: pieces.is_unknown, 3: pieces.is_control, 6: pieces.is_byte, 1: lambda _: True}
    return write_gguf(
        path,
        model="llama",
        tokens=[pieces.id_to_piece(i) for i in ids],
        scores=[pieces.get_score(i) for i in ids],
        token_type=[next(kind for kind, test in kinds.items() if test(i)) for i in ids],
    )


def gguf_keys(tokenizer_json):
    model = json.loads(tokenizer_json)["model"]
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": sorted(model["vocab"], key=model["vocab"].get),
        "merges": [" ".join(pair) for pair in model["merges"]],
    }


def tokenize(hexpert, model, text, *flags, **options):
    data = text.encode() if isinstance(text, str) else text
    result = hexpert("tokenize", model, "-f", "-", *flags, input=data, text=False, **options)
    return json.loads(result.stdout)
