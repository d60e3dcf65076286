"""Cutting, reordering and joining a `Weight` changes none of its values, whatever its form."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ekiden_engine.rounding import ceil_div
from ekiden_engine.weight import DOUBLED_FP4, WHOLE_ROW, Groups, Weight, join
from ekiden_transport.errors import StartupError

N = 6
E4M3 = torch.float8_e4m3fn
WIDTHS = st.sampled_from([16, 96, 200, 256, 576])
SIZES = st.sampled_from([16, 32, 128, 256, WHOLE_ROW])
KINDS = ("dense", "fp8", "int8", "constant zero", "varying zeros", "table", "minimums")


@st.composite
def weights(draw, num_inputs=None, kinds=KINDS):
    num_inputs, kind, size = num_inputs or draw(WIDTHS), draw(st.sampled_from(kinds)), draw(SIZES)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    dtype = draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32]))

    def count(size):
        return 1 if size == WHOLE_ROW else ceil_div(num_inputs, size)

    def floats(size, dtype):
        return Groups(torch.randn(N, count(size), generator=generator).to(dtype), size)

    def integers(size, bits):
        return Groups(torch.randint(2**bits, (N, count(size)), generator=generator, dtype=torch.uint8), size)

    if kind == "dense":
        return Weight(floats(1, dtype).values)
    if kind == "fp8":
        return Weight(floats(1, E4M3).values, (floats(size, dtype),))
    if kind == "int8":
        return Weight(integers(1, 8).values.view(torch.int8), (floats(size, dtype),))
    if kind == "table":
        return Weight(integers(1, 4).values, (floats(16, E4M3), floats(WHOLE_ROW, torch.float32)), 4, DOUBLED_FP4)
    bits = draw(st.sampled_from([2, 3, 4, 5, 6, 8]))
    codes = integers(1, bits).values
    if kind == "minimums":
        scales, minimums = ((integers(32, 6), floats(256, torch.float16)) for _ in range(2))
        return Weight(codes, scales, bits, minimums=minimums)
    zero = integers(size, bits) if kind == "varying zeros" else draw(st.sampled_from([0, 1, 2 ** (bits - 1)]))
    return Weight(codes, (floats(size, dtype),), bits, zero=zero)


def several(kinds=KINDS):
    return WIDTHS.flatmap(lambda width: st.lists(weights(width, kinds), min_size=2, max_size=3))


@given(weight=weights(), data=st.data())
def test_a_value_is_as_the_docstring_says(weight, data):
    row, column = data.draw(st.integers(0, N - 1)), data.draw(st.integers(0, weight.num_inputs - 1))

    def at(groups):
        return groups.values[row, column // groups.size if groups.size else 0].item()

    def product(factors):
        return torch.tensor([at(each) for each in factors], dtype=torch.float64).prod().item()

    code = weight.codes[row, column].item()
    number = weight.table[code] if weight.table else code
    zero = weight.zero if isinstance(weight.zero, int) else at(weight.zero)
    expected = product(weight.scales) * (number - zero) - (product(weight.minimums) if weight.minimums else 0)
    assert weight.expand()[row, column].item() == pytest.approx(expected, rel=1e-6, abs=1e-4)


@given(weight=weights(), picked=st.lists(st.integers(0, N - 1), min_size=1), rows=st.slices(N))
def test_rows(weight, picked, rows):
    rows = slice(rows.start, rows.stop)
    assert torch.equal(weight.rows(rows).expand(), weight.expand()[rows])
    assert torch.equal(weight.rows(torch.tensor(picked)).expand(), weight.expand()[picked])
    assert weight.rows(rows).form == weight.form


@given(weight=weights())
def test_added_rows_are_zeros(weight):
    padded = weight.rearrange(lambda tensor: torch.nn.functional.pad(tensor, (0, 0, 0, 2)))
    assert torch.equal(padded.expand(), torch.cat([weight.expand(), torch.zeros(2, weight.num_inputs)]))


@given(weight=weights(), data=st.data())
def test_columns_cut_at_any_multiple_of_16(weight, data):
    edges = st.sampled_from([*range(0, weight.num_inputs, 16), weight.num_inputs])
    columns = slice(*sorted(data.draw(st.sets(edges, min_size=2, max_size=2))))
    assert torch.equal(weight.columns(columns).expand(), weight.expand()[:, columns])


def test_only_whole_rows_can_be_cut_anywhere():
    codes = torch.ones(N, 64, dtype=torch.int8)
    assert Weight(codes, (Groups(torch.ones(N, 1), WHOLE_ROW),)).columns(slice(3, 24)).num_inputs == 21
    with pytest.raises(StartupError, match="--tensor-parallel-size"):
        Weight(codes, (Groups(torch.ones(N, 2), 32),)).columns(slice(0, 24))


@given(parts=several() | several(KINDS[2:]) | several(["fp8"]), merge=st.sampled_from([torch.cat, torch.stack]))
def test_joining_mixed_forms(parts, merge):
    assert torch.equal(join(parts, merge).expand(), merge([each.expand() for each in parts]))


@given(weight=weights())
def test_joining_one_form_keeps_it(weight):
    joined = join([weight.rows(slice(0, 2)), weight.rows(slice(2, N))])
    assert joined.form == weight.form
    assert torch.equal(joined.expand(), weight.expand())


@given(size=st.sampled_from([16, 48, 96, 128, 512, 768]), num_inputs=st.integers(1, 2000))
def test_groups_of_any_multiple_of_16_get_a_size_that_backends_take(size, num_inputs):
    groups = Groups.of(torch.arange(ceil_div(num_inputs, size))[None], size, num_inputs)
    assert groups.size in (16, 32, 64, 128, 256, WHOLE_ROW)
    assert torch.equal(groups.split(1, num_inputs).values[0], torch.arange(num_inputs) // size)
