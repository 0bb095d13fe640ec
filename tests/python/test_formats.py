"""The scalar decoders against the gguf package. The harness holds every tier to those decoders."""

import subprocess

import gguf
import numpy as np
import pytest

QUANTIZED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
FORMATS = ["F32", "F16", "BF16", *QUANTIZED]


@pytest.fixture
def decode_blocks(hexpert):
    program = hexpert.path.with_name("decode_blocks")
    assert program.is_file(), f"{program} is missing: build with -DHX_TESTS=ON"

    def run(*arguments, data=b""):
        return subprocess.run(
            [program, *arguments], input=data, capture_output=True, check=True
        ).stdout

    return run


def test_numbers_and_sizes_are_those_of_gguf(decode_blocks):
    rows = [line.split() for line in decode_blocks().decode().splitlines()]
    assert [row[0] for row in rows] == FORMATS
    for name, *numbers in rows:
        kind = gguf.GGMLQuantizationType[name]
        assert [int(number) for number in numbers] == [kind.value, *gguf.GGML_QUANT_SIZES[kind]]


@pytest.mark.parametrize("name", FORMATS)
def test_random_blocks_decode_to_the_same_bits(decode_blocks, name):
    """Every byte is random, so scales are also subnormal, huge, infinite and NaN."""
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    shape = ((1 << 20) // values, size)
    blocks = np.random.default_rng(kind.value).integers(0, 256, shape, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        expected = gguf.dequantize(blocks, kind).astype(np.float32).ravel()
    actual = np.frombuffer(decode_blocks(name, data=blocks.tobytes()), np.float32)

    numbers = ~np.isnan(expected)
    assert numbers.mean() > 0.9
    np.testing.assert_array_equal(np.isnan(actual), ~numbers)
    np.testing.assert_array_equal(
        actual[numbers].view(np.uint32), expected[numbers].view(np.uint32)
    )
