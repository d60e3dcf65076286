"""GGUF files, written by the `gguf` package, and random blocks to fill them with."""

from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# Where each type's blocks have a float16.
_HALVES = {
    **dict.fromkeys(("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}
QUANTIZED_TYPES = list(_HALVES)


@dataclass
class Contents:
    """What a file will hold. Each tensor is a float32 array, or the bytes of its rows with the name of their type."""

    architecture: str
    metadata: dict
    tensors: dict

    def write(self, path, max_tensors=0, alignment=None):
        """Return the path of the first file."""
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=max_tensors)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in self.metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, "F32")
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=Type[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]

    def quantize(self, type_of):
        """Store each matrix as the type that `type_of` gives for its name. K and IQ types get random values."""
        for seed, (name, values) in enumerate(self.tensors.items()):
            if values.ndim > 1:
                kind = type_of(name)
                if kind.endswith("_K") or kind.startswith("IQ"):
                    self.tensors[name] = random_blocks(kind, values.shape, seed, spread=values.std()), kind
                else:
                    self.tensors[name] = gguf.quants.quantize(values, Type[kind]), kind
        return self

    def expanded(self):
        """The same values in float32, by the package's own expansion."""
        tensors = {
            name: gguf.quants.dequantize(each[0], Type[each[1]]) if isinstance(each, tuple) else each
            for name, each in self.tensors.items()
        }
        return Contents(self.architecture, self.metadata, tensors)


def random_blocks(kind, shape, seed, spread=None):
    """Random bytes whose scales are any finite numbers, or else give values of about this root mean square."""
    generator = np.random.default_rng(seed)
    block_len, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = generator.integers(0, 256, (np.prod(shape) // block_len, block_bytes), np.uint8)
    halves = [blocks[:, at : at + 2].view(np.float16) for at in _HALVES.get(kind, ())]
    for half in halves:
        half[~np.isfinite(half)] = 0
        if spread:
            half[:] = generator.uniform(-1, 1, (len(blocks), 1))
    if spread:
        factor = spread / gguf.quants.dequantize(blocks, Type[kind]).std()
        for half in halves:
            half[:] = half.astype(np.float32) * factor
    return blocks.reshape(*shape[:-1], -1)
