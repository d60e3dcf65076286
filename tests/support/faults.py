"""Faults of the kinds that a GPU or its compiler might have, planted under the backend's launches."""

import inspect
from unittest import mock

import torch
import triton
import triton.language as tl

from ekiden_engine.backends.cuda import launcher
from ekiden_engine.backends.cuda.attention import softmax


def on_launch(name, spoil):
    """`spoil(arguments, run)` takes the place of each launch of that kernel."""
    real = launcher.launch

    def launch(kernel, grid, *values, **options):
        if kernel.__name__ != name:
            return real(kernel, grid, *values, **options)
        arguments = dict(zip(inspect.signature(kernel.fn).parameters, values, strict=False)) | options
        return spoil(arguments, lambda **changes: real(kernel, grid, **arguments | changes))

    return mock.patch.object(launcher, "launch", launch)


def wrong_tile(columns):
    """It multiplies only the first tile of inputs."""

    def spoil(arguments, run):
        if arguments["columns_per_tile"] != columns:
            return run()
        x = arguments["x"].clone()
        x[:, 64:] = 0
        return run(x=x)

    return on_launch("matmul", spoil)


def tile_with_other_sums(columns):
    """Its float32 sums are off in their last bit, which rounding nearly always hides."""

    def spoil(arguments, run):
        run()
        if arguments["columns_per_tile"] == columns and arguments["low_bits"]:
            arguments["y"].view(torch.int16).bitwise_xor_(1)

    return on_launch("matmul", spoil)


def crashing_tile(gpu, columns):
    def spoil(arguments, run):
        return gpu.spoil_context() if arguments["columns_per_tile"] == columns else run()

    return on_launch("matmul", spoil)


@triton.jit
def _merge_fused_otherwise(running, segment):
    peak, total, sums = running
    part_peak, part_total, part = segment
    merged = tl.maximum(peak, part_peak)
    old, new = tl.exp2(peak - merged), tl.exp2(part_peak - merged)
    return merged, tl.fma(total, old, part_total * new), tl.fma(part, new[:, None], sums * old[:, None])


def fused_attention(is_affected=lambda arguments: True):
    """As an assembler might, it fuses the other multiply of a sum of two products, in the prefill's kernel only."""

    def spoil(arguments, run):
        if not is_affected(arguments):
            return run()
        with mock.patch.object(softmax, "merge", _merge_fused_otherwise):
            return run()

    return on_launch("attention", spoil)
