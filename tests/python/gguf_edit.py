"""Rewrites a GGUF file with the gguf package, so that tests can change its keys and tensors."""

import gguf
import numpy as np

KINDS = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.INT64,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}


def float_tensors(path):
    """Every tensor by name, dequantized."""
    return {
        tensor.name: np.array(gguf.dequantize(tensor.data, tensor.tensor_type), dtype=np.float32)
        for tensor in gguf.GGUFReader(path).tensors
    }


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rewrite(source, target, keys=None, tensors=None, **options):
    """Copies `source` in F32, with some keys and tensors replaced, added, or if None left out.
    A tensor in another type is given as its bytes, its shape and the type's number."""
    keys = keys or {}
    fields = gguf.GGUFReader(source).fields
    writer = gguf.GGUFWriter(target, "", **options)
    writer.kv_data[0].clear()
    for name, field in fields.items():
        if not name.startswith("GGUF.") and name not in keys:
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        if value is not None:
            known = fields.get(name)  # llama.cpp insists on a key's usual type
            keeps_type = (
                known and type(known.contents()) is type(value) is int and 0 <= value < 2**31
            )
            writer.add_key_value(name, value, known.types[0] if keeps_type else KINDS[type(value)])
    for name, values in {**float_tensors(source), **(tensors or {})}.items():
        if isinstance(values, tuple):  # as int8, the package takes a type that it doesn't know
            writer.add_tensor(name, values[0].view(np.int8), *values[1:])
        elif values is not None:
            writer.add_tensor(name, values)
    finish(writer)
    return target
