"""Row and column slices of a Weight."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bitroof
from reference import CONVROT, E4M3, F32, FP8, INT4, INT8, ORBIT3, Case, Format

FORMS = [
    INT4,
    INT8,
    dataclasses.replace(FP8, block=(8, 16)),
    Format("int", 8, (0, 0)),
    Format("uint", 3, (1, 24), shift="zero_point", rows="flat"),
    Format("uint", 5, (3, 8), E4M3, shift="shift", coarse=(2, 4), rows="offset"),
    Format("table", 1, (1, 16), transform="column_scale", rows="tight"),
]


def ranges(size):
    return st.integers(0, size - 1).flatmap(
        lambda start: st.integers(start + 1, size).map(lambda stop: slice(start, stop))
    )


@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form.code}{form.bits}")
@pytest.mark.parametrize("k", [96, 133])
def test_a_slice_is_that_part_of_the_matrix(device, form, k):
    case = Case(form, 37, k, device)

    @settings(max_examples=12, derandomize=True, deadline=None, database=None)
    @given(ranges(37), ranges(k))
    def check(rows, columns):
        part, expected = case.w[rows, columns], case.dense[rows, columns]
        close = {"rtol": 1e-5, "atol": 1e-6 * float(case.magnitude.max())}
        torch.testing.assert_close(part.dequantize(F32).double(), expected, **close)
        identity = torch.eye(part.shape[1], device=device)
        torch.testing.assert_close(bitroof.linear(identity, part).T.double(), expected, **close)

    check()


def test_a_slice_on_group_edges_shares_memory():
    w = bitroof.quantize(torch.randn(64, 512), "int4")
    part = w[16:48, 128:384]
    assert part.layout == dataclasses.replace(w.layout, n=32, k=256)
    for ours, theirs in zip(part.tensors[:3], w.tensors, strict=False):
        assert ours.untyped_storage().data_ptr() == theirs.untyped_storage().data_ptr()
    assert part.to(copy=True).tensors.codes.untyped_storage().nbytes() == 32 * 128


@pytest.mark.parametrize("form", [CONVROT, ORBIT3])
def test_rows_keep_the_transform(form):
    case = Case(form, 20, 192, "cpu")
    for rows in (slice(3, 11), slice(-4, None), slice(9, 2)):
        torch.testing.assert_close(case.w[rows].dequantize(F32), case.dense[rows].float())


def test_columns_may_be_cut_only_between_rotation_blocks():
    case = Case(CONVROT, 8, 768, "cpu")
    torch.testing.assert_close(case.w[:, 256:].dequantize(F32), case.dense[:, 256:].float())
    with pytest.raises(ValueError, match="must not cut a rotation block of 256, got 0:384"):
        case.w[:, :384]
    with pytest.raises(ValueError, match="must not cut the weight's rotation blocks"):
        Case(ORBIT3, 8, 192, "cpu").w[:, :64]


def test_a_gather_may_be_cut_only_where_it_stays_inside():
    gather = torch.cat([torch.randperm(32), 32 + torch.arange(32).flip(0)])
    codes = torch.randint(-99, 99, (4, 64), dtype=torch.int8)
    w = bitroof.Weight.int8(codes, torch.ones(4), transform=bitroof.Transform(gather=gather))
    assert torch.equal(w[:, 32:].dequantize(), codes[:, 32:].flip(1).float())
    with pytest.raises(ValueError, match="must not cut the weight's groups"):
        w[:, 48:]


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (3, TypeError, "one or two slices, got 3"),
        (slice(None, None, 2), ValueError, "a step of 1"),
        ((slice(None), slice(5, 5)), ValueError, "must keep a column, got 5:5"),
    ],
)
def test_other_indices_are_refused(index, error, message):
    with pytest.raises(error, match=message):
        bitroof.quantize(torch.randn(8, 32), "int8")[index]
