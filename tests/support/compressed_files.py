"""Quantizes tiny models with the compressed-tensors library, as llm-compressor does when it has no data."""

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch.nn.functional import max_pool2d


def compress(model, groups, ignore=(), storage=None):
    """Compress the model in place, and return its compressor. `groups` is the config's `config_groups`."""
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)), show_progress=False)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _choose_scales(module, module.quantization_scheme.weights)
        for name in ("input_scale", "input_global_scale"):
            if hasattr(module, name):
                getattr(module, name).data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model, storage)
    compressor.compress_model(model)
    return compressor


def _choose_scales(module, args):
    weight = module.weight.data
    block = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": args.block_structure}
    size = tuple(block.get(args.strategy, (1, args.group_size)))
    lowest, highest = (sign * max_pool2d(sign * weight[None], size, ceil_mode=True)[0] for sign in (-1, 1))
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(lowest, highest, args, overall)
    with torch.no_grad():
        module.weight_scale.copy_(scales.view(module.weight_scale.shape))
        module.weight_zero_point.copy_(zeros.view(module.weight_zero_point.shape))
