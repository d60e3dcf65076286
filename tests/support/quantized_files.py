"""Writes quantized safetensors from each format's description, with none of the readers' code.

A writer takes a matrix. It returns the module's tensors, and the float32 values that they stand for.
"""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ekiden_engine.checkpoint.files import weight_files
from ekiden_engine.checkpoint.quantized.checkpoint import open_safetensors
from tests.support.models import edit_json

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack_words(codes, bits):
    """Each row as one stream of bits, lowest first, in int32."""
    stream = (codes.numpy().astype(np.uint8)[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32))


def spread(values, height, width, shape):
    """A number for each block, as one for each weight."""
    return values.float()[torch.arange(shape[0]) // height][:, torch.arange(shape[1]) // width]


def largest_in_blocks(matrix, height, width):
    return torch.nn.functional.max_pool2d(matrix.abs()[None], (height, width), ceil_mode=True)[0]


def round_to_integers(matrix, bits, group_size, sym):
    """Codes, zeros, scales and values. Zeros and the scales' signs are random, so that every one of them occurs."""
    width = matrix.shape[1] if group_size == -1 else group_size
    scales = largest_in_blocks(matrix, 1, width) / 2 ** (bits - 1)
    scales = (scales * (torch.randint(2, scales.shape) * 2 - 1)).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if sym else torch.randint(2**bits, scales.shape)
    scale, zero = (spread(each, 1, width, matrix.shape) for each in (scales, zeros))
    codes = (matrix / scale + zero).round().clamp(0, 2**bits - 1)
    return codes, zeros, scales, scale * (codes - zero)


def gptq(matrix, bits=4, group_size=32, sym=False, version=1):
    codes, zeros, scales, values = round_to_integers(matrix, bits, group_size, sym)
    stored_zeros = (zeros - 1) % 2**bits if version == 1 else zeros
    indices = torch.arange(matrix.shape[1], dtype=torch.int32) // (matrix.shape[1] if group_size == -1 else group_size)
    tensors = {"qweight": pack_words(codes, bits).T, "qzeros": pack_words(stored_zeros.T, bits), "scales": scales.T}
    return tensors | {"g_idx": indices}, values


def awq(matrix, group_size=32, sym=False):
    codes, zeros, scales, values = round_to_integers(matrix, 4, group_size, sym)
    order = torch.arange(len(matrix)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    qweight, qzeros = (pack_words(each[order].T, 4) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def fp8(matrix, height=None, width=None, part="weight_scale_inv", store=lambda scales: scales, powers_of_two=False):
    height, width = height or matrix.shape[0], width or matrix.shape[1]
    scales = largest_in_blocks(matrix, height, width) / 448
    if powers_of_two:
        scales = scales.log2().ceil().exp2()
    scale = spread(scales, height, width, matrix.shape)
    codes = (matrix / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, part: store(scales)}, codes.float() * scale


def modelopt_fp8(matrix):
    tensors, values = fp8(matrix, part="weight_scale", store=torch.squeeze)
    return tensors | {"input_scale": torch.tensor(0.3)}, values


def modelopt_nvfp4(matrix):
    overall = matrix.abs().max() / (6 * 448)
    scales = (largest_in_blocks(matrix, 1, 16) / (6 * overall)).to(torch.float8_e4m3fn)
    scale = spread(scales, 1, 16, matrix.shape) * overall
    codes = ((matrix / scale)[..., None] - E2M1).abs().argmin(-1)
    pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    return {"weight": pairs, "weight_scale": scales, "weight_scale_2": overall}, E2M1[codes] * scale


def save_tensors(folder, tensors):
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})


def open_folder(folder):
    return open_safetensors(folder, weight_files(folder))


def open_modules(folder, settings, **modules):
    """A checkpoint of only these modules, each given as its tensors."""
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    save_tensors(folder, {f"{name}.{part}": each for name, parts in modules.items() for part, each in parts.items()})
    return open_folder(folder)


def quantize_folder(folder, settings, choose_writer):
    """Quantize a saved model in place, with `choose_writer(name)` for each matrix. Return its tensors, expanded."""
    stored, expanded = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        writer = choose_writer(name) if tensor.dim() == 2 else None
        if writer is None:
            stored[name] = expanded[name] = tensor.clone()
        else:
            parts, expanded[name] = writer(tensor.float())
            stored |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
    save_tensors(folder, stored)
    edit_json(folder / "config.json", quantization_config=settings)
    return expanded
