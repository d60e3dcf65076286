import pytest
import torch
import triton
import triton.language as tl

from gpu_checks import kernels
from tests.support.gpu import only_without_gpu, open_gpu

each_dtype = pytest.mark.parametrize("dtype", kernels.DTYPES.values(), ids=kernels.DTYPES)


@pytest.fixture(scope="module")
def gpu():
    return open_gpu()


@each_dtype
@pytest.mark.parametrize("reproducible", [True, False])
def test_matmul_gate_and_embedding(gpu, dtype, reproducible):
    kernels.check_matmul(gpu, dtype, reproducible)


@each_dtype
def test_norm(gpu, dtype):
    kernels.check_norm(gpu, dtype)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [*((case, torch.bfloat16) for case in kernels.ATTENTION_CASES), ("128 wide, window", torch.float16)],
)
def test_rotary_and_attention_as_prefill_decode_and_verification(gpu, case, dtype):
    kernels.check_attention(gpu, dtype, *kernels.ATTENTION_CASES[case])


@pytest.mark.parametrize("vocab_size", [301, 5000])
def test_sampling_and_logprobs(gpu, vocab_size):
    kernels.check_sampling(gpu, vocab_size)


def test_int8_activations_layer_norm_and_unmasked_attention(gpu):
    kernels.check_variants(gpu, torch.float16)


def test_experts(gpu):
    kernels.check_experts(gpu, torch.float16, int8=True)


@only_without_gpu
def test_the_interpreter_catches_an_access_out_of_bounds(gpu):
    @triton.jit
    def fill(target):
        tl.store(target + tl.arange(0, 8), 1.0)

    fill[(1,)](torch.empty(8))
    with pytest.raises(Exception, match="out of bounds"):
        fill[(1,)](torch.empty(9)[:7])
