"""The scalar decoders against the gguf package. The harness holds every tier to those decoders."""

import subprocess

import gguf
import numpy as np
import pytest

QUANTIZED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
CODEBOOKS = ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]
LEVELS = ["MXFP4", "NVFP4", "IQ4_NL", "IQ4_XS"]
FORMATS = ["F32", "F16", "BF16", *QUANTIZED, "Q2_0", *LEVELS, *CODEBOOKS, "F8_E4M3"]


def describe(name):
    """The type's number, and the values and bytes of a block. The gguf package lacks two."""
    if name in ("Q2_0", "F8_E4M3"):
        return [42, 64, 18] if name == "Q2_0" else [43, 32, 32]
    kind = gguf.GGMLQuantizationType[name]
    return [kind.value, *gguf.GGML_QUANT_SIZES[kind]]


def dequantize(blocks, name):
    if name == "Q2_0":
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        return blocks[:, :2].view(np.float16) * (bits[:, 0::2] + 2 * bits[:, 1::2] - 1)
    if name == "F8_E4M3":
        exponent, fraction = (blocks >> 3 & 15).astype(int), (blocks & 7) / 8
        size = np.where(exponent > 0, (1 + fraction) * 2.0 ** (exponent - 7), fraction / 64)
        return np.where(blocks & 127 == 127, np.nan, np.where(blocks > 127, -size, size))
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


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
        assert [int(number) for number in numbers] == describe(name)


@pytest.mark.parametrize("name", FORMATS)
def test_random_blocks_decode_to_the_same_bits(decode_blocks, name):
    """Every byte is random, so scales are also subnormal, huge, infinite and NaN."""
    number, values, size = describe(name)
    shape = ((1 << 20) // values, size)
    blocks = np.random.default_rng(number).integers(0, 256, shape, dtype=np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        expected = dequantize(blocks, name).astype(np.float32).ravel()
    actual = np.frombuffer(decode_blocks(name, data=blocks.tobytes()), np.float32)

    numbers = ~np.isnan(expected)
    assert numbers.mean() > 0.9
    np.testing.assert_array_equal(np.isnan(actual), ~numbers)
    np.testing.assert_array_equal(
        actual[numbers].view(np.uint32), expected[numbers].view(np.uint32)
    )
