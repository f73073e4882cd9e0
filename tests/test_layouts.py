"""AWQ's and Marlin's tiles and transposed bytes, on every kernel that can reach them."""

import contextlib
import dataclasses

import pytest
import torch

import bitroof
from backends import Backend, embed, has_tuned_bf16
from bitroof import tiles
from bitroof.layout import E4M3, SIGNED, UNSIGNED, Tensors, layout_text
from reference import BF16, F16, F32, assert_within


@dataclasses.dataclass(frozen=True)
class Kind:
    order: int
    bits: int
    code_type: int
    group: int = 0


AWQ, MARLIN = Kind(tiles.AWQ, 4, UNSIGNED, 128), Kind(tiles.MARLIN, 4, UNSIGNED, 128)
MARLIN_FP8 = Kind(tiles.MARLIN, 8, E4M3)
TILED = {"awq": AWQ, "marlin": MARLIN, "marlin-fp8": MARLIN_FP8}
KINDS = TILED | {
    "marlin-int8-groups": Kind(tiles.MARLIN, 8, SIGNED, 32),
    "transposed-int8": Kind(tiles.TRANSPOSED, 8, SIGNED),
    "transposed-int4": Kind(tiles.TRANSPOSED, 4, UNSIGNED, 64),
}


def positions(kind, rows, cols):
    """The number of each code in memory, by the formulas of bitroof.h."""
    n, k = torch.arange(rows)[:, None], torch.arange(cols)
    if kind.order == tiles.TRANSPOSED:
        per_byte = 8 // kind.bits
        return (k // per_byte * rows + n) * per_byte + k % per_byte
    if kind.order == tiles.AWQ:
        within = 32 * (k // 32 % 2) + 8 * (k // 2 % 4) + 4 * (k % 2) + k // 8 % 4
        return 4 * cols * (n // 4) + 256 * (k // 64) + 64 * (n % 4) + within
    h, e = n // 8 % 2, k % 2
    within = 128 * (n % 8) + 32 * (k // 2 % 4) + 8 * (n // 16 % 4) + k // 8 % 2
    last = 4 * e + 2 * h if kind.bits == 4 else 4 * h + 2 * e
    return 16 * rows * (k // 16) + 1024 * (n // 64) + within + last


def stored_table(kind, table):
    row = torch.arange(len(table))
    if kind.order == tiles.MARLIN and table.shape[1] > 1:
        row = row // 64 * 64 + row % 8 * 8 + row // 8 % 8
    elif kind.order == tiles.MARLIN:
        row = row // 32 * 32 + row // 2 % 4 * 8 + row // 8 % 4 * 2 + row % 2
    return table[row].T.contiguous()


def draw(kind, n, k, dtype, device, offset=0):
    """A weight, its values in float64, and the magnitudes that its errors are relative to."""
    codes = torch.randint(0, 1 << kind.bits, (n, k), dtype=torch.uint8)
    if kind.code_type == E4M3:
        codes[codes & 0x7F == 0x7F] = 0
    types = {E4M3: torch.float8_e4m3fn, SIGNED: torch.int8, UNSIGNED: torch.uint8}
    group = min(kind.group or k, k)
    scale = ((torch.rand(n, -(-k // group)) + 0.5) * 2.0 ** (-2 - kind.bits)).to(dtype)
    shift = (-torch.rand_like(scale) / 4) if kind.code_type == UNSIGNED else None
    groups = torch.arange(k) // group
    dense = codes.view(types[kind.code_type]).double() * scale.double()[:, groups]
    offsets = 0 if shift is None else shift.double()[:, groups]

    stream = torch.empty(n * k, dtype=torch.uint8)
    stream[positions(kind, n, k).flatten()] = codes.flatten()
    stream = stream if kind.bits == 8 else stream[::2] | stream[1::2] << 4
    tables = [stored_table(kind, table) for table in (scale, shift) if table is not None]
    tensors = Tensors(*(embed(tensor.to(device), offset) for tensor in (stream, *tables)))
    text = layout_text(n, k, kind.bits, kind.code_type, 1, group, order=kind.order)
    w = bitroof.Weight(text, tensors, dtype)
    return w, (dense + offsets).to(device), (dense.abs() + abs(offsets)).to(device)


def tuned_kernels():
    has_wgmma = "cuda_wgmma" in bitroof.testing.kernels("cuda")
    return ("tiled_cuda", "tiled_wgmma_cuda")[: 1 + has_wgmma]


def with_layout_kernels(backend):
    own = {"cpu": ("any_layout_cpu",), "cuda": (*tuned_kernels(), "any_layout_cuda")}[
        backend.device
    ]
    extra = () if backend.kernels == ("portable",) else own
    return Backend(backend.device, backend.kernels + extra)


def check(backend, drawn, m, **options):
    w, dense, magnitude = drawn
    x = embed(torch.randn(m, dense.shape[1], device=backend.device).to(w.dtype), padding=8)
    bias = torch.randn(len(dense), device=backend.device).to(w.dtype)
    expected = x.double() @ dense.T + bias.double()
    epsilon = max(torch.finfo(w.dtype).eps, 2**-18)
    # Each weight is rounded on its own, so those errors add up as a random walk.
    spread = (x.double().square() @ magnitude.square().T).sqrt()
    bound = epsilon * (4 * spread + expected.abs())
    found = backend.results(x, w, bias, **options)
    for kernel, y in found.items():
        assert_within(y, expected, bound, f"{kernel}, M = {m}")
    return found


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_dequantize_and_gradient(backend, kind):
    w, dense, _ = draw(kind, 192, 256, F16, backend.device)
    stored = bitroof.ops.dequantize(*w.arguments)
    torch.testing.assert_close(stored.double(), dense, rtol=1e-6, atol=1e-7)
    x = torch.randn(3, 256, device=backend.device, requires_grad=True)
    bitroof.linear(x, w).sum().backward()
    torch.testing.assert_close(x.grad.double(), dense.sum(0).expand(3, -1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(("dtype", "k", "offset"), [(F16, 384, 0), (BF16, 128, 0), (F32, 192, 1)])
def test_products_whole_in_slabs_and_without_scratch(backend, kind, dtype, k, offset):
    drawn, backend = draw(kind, 320, k, dtype, backend.device, offset), with_layout_kernels(backend)
    assert len(check(backend, drawn, 3)) > (backend.kernels != ("portable",))
    check(backend, drawn, 19, scratch_limit=320 * k * kind.bits // 12, out_padding=3)
    check(backend, drawn, 2, scratch_limit=0, out_dtype=F32)


@pytest.mark.parametrize(("kind", "n", "k"), [("awq", 12, 64), ("transposed-int4", 131, 70)])
def test_ragged_shapes(backend, kind, n, k):
    drawn = draw(KINDS[kind], n, k, F16, backend.device)
    for limit in (None, 7000):
        check(with_layout_kernels(backend), drawn, 5, scratch_limit=limit)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_quantized_activations_give_what_rows_give(backend, kind):
    w, _, _ = draw(kind, 128, 256, F16, backend.device)
    ((_, layout, tensors),) = bitroof.layout.row_slabs(w.layout, w.tensors)
    x = torch.randn(5, 256, device=backend.device)
    mode = "fp8" if kind.code_type == E4M3 else "int8"
    expected = bitroof.linear(x, bitroof.Weight(layout.text, tensors, F16), activations=mode)
    for kernel, y in with_layout_kernels(backend).results(x, w, activations=mode).items():
        torch.testing.assert_close(
            y, expected, rtol=2e-3, atol=2e-3 * expected.std().item(), msg=kernel
        )


@pytest.mark.cuda
@pytest.mark.parametrize("kind", TILED.values(), ids=TILED)
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_the_tuned_kernels_at_every_height_and_split(kind, dtype):
    if dtype == BF16 and not has_tuned_bf16("cuda"):
        pytest.skip("this GPU has no bf16 tensor cores")
    torch.manual_seed(0)
    tiled, least = Backend("cuda", tuned_kernels()), 64 if kind is AWQ else 16
    older = (
        ["sm_75"] if dtype == F16 else ["sm_86"] * (torch.cuda.get_device_capability() >= (8, 6))
    )
    for n, k in ((64, 4096 + 2 * least), (1216, 512 + least), (4160, 1024), (17024, 256)):
        drawn = draw(kind, n, k, dtype, "cuda")
        for device in (None, *older):
            with bitroof.testing.plan_as(device) if device else contextlib.nullcontext():
                for m in (1, 8, 13, 32, 48, 64, 150, 700):
                    check(tiled, drawn, m, scratch_limit=0, out_offset=m % 3 // 2)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", TILED.values(), ids=TILED)
@pytest.mark.parametrize("m", [1, 48, 64])
def test_tiles_are_read_in_place_with_the_same_bits_on_every_run(kind, m):
    drawn = draw(kind, 2048, 4096, F16, "cuda")
    check(Backend("cuda", tuned_kernels()), drawn, m)
    x = torch.randn(m, 4096, dtype=F16, device="cuda")
    assert bitroof.plan(x, drawn[0]).kernel in tuned_kernels()
    results = torch.stack([bitroof.linear(x, drawn[0]) for _ in range(100)])
    assert (results == results[0]).all()
