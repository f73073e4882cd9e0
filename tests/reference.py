"""Random weights with float64 references that share no code with the library."""

import dataclasses
import functools
import math

import torch

import bitroof
from backends import embed
from row_reference import EPS32, QuantizedRows, activate, rounded_table

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FLOATS = (F16, BF16, F32)
SCALE_DTYPES = (*FLOATS, E4M3, E8M0, torch.int8, torch.uint8)


@dataclasses.dataclass(frozen=True)
class Format:
    code: str = "uint"  # or "int", "e4m3", "e5m2", "table"
    bits: int = 4
    block: tuple = (1, 128)  # 0 spans a dimension
    scale_dtype: torch.dtype = F32
    shift: str | None = None  # or "shift", "zero_point"
    coarse: tuple | None = None  # in groups
    transform: str | None = None  # or "convrot", "orbit", "gather", "column_scale"
    rows: str = "aligned"  # or "tight", "flat", "offset"
    table_dtype: torch.dtype = F32
    rotation_block: int = 0  # by default, the largest usual one that divides K
    activations: str = "float"
    input_act: str | None = None


INT4 = Format(shift="shift", scale_dtype=BF16)
INT8 = Format("int", 8, (1, 0))
FP8 = Format("e4m3", 8, (1, 0))
CONVROT = dataclasses.replace(INT8, transform="convrot")
ORBIT3 = Format("table", 3, (1, 0), BF16, transform="orbit", rows="flat")
MAIN_FORMATS = {"int4": INT4, "int8": INT8, "fp8": FP8, "convrot": CONVROT, "orbit3": ORBIT3}

W8A8 = dataclasses.replace(CONVROT, activations="int8")
W4A4 = dataclasses.replace(ORBIT3, bits=4, activations="orbit4")
FP8_FP8 = dataclasses.replace(FP8, activations="fp8")
QUANTIZED_FORMATS = {"w8a8": W8A8, "w4a4": W4A4, "fp8-fp8": FP8_FP8}
ALL_FORMATS = MAIN_FORMATS | QUANTIZED_FORMATS


def pack_bits(codes, bits):
    """One bit at a time; the last byte is filled with ones."""
    places = torch.arange(8, dtype=torch.uint8, device=codes.device)
    stream = (codes[..., None] >> places[:bits] & 1).flatten(-2)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % 8), value=1)
    return (stream.unflatten(-1, (-1, 8)) << places).sum(-1, dtype=torch.uint8)


@functools.cache
def rotation_matrix(kind, block, device):
    base = 1 - 2 * torch.eye(4).flip(0) if kind == "convrot" else torch.tensor([[1, 1], [1, -1]])
    matrix = torch.ones(1, 1, dtype=F64)
    while len(matrix) < block:
        matrix = torch.kron(matrix, base.double())
    return (matrix / math.sqrt(block)).to(device)


def rotate(values, kind, block):
    """A large matrix is the Kronecker product of two smaller ones."""
    inner = min(block, 256)
    outer_matrix, inner_matrix = (
        rotation_matrix(kind, side, values.device) for side in (block // inner, inner)
    )
    rotated = values.unflatten(-1, (-1, block // inner, inner)) @ inner_matrix
    return (rotated.mT @ outer_matrix).mT.flatten(-3)


class Case:
    """A random weight `w`, what it holds (`stored`), and |scale·value| + |shift| (`magnitude`).

    With `exact`, every weight is exact in 16 bits and x holds small integers, so that nothing but
    a float32 sum can round: one wrong term among thousands then shows.
    """

    def __init__(self, form, n, k, device, *, seed=0, size=0.05, exact=False):
        self.form, self.n, self.k, self.device, self.exact = form, n, k, device, exact
        self.random = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
        codes, values, table = self._draw_codes()
        block = (form.block[0] or max(n, 1), form.block[1] or k)
        options = {"block": block, "transform": self._draw_transform()}
        unit = size / {"e4m3": 64, "e5m2": 64, "table": 1}.get(form.code, 2 ** (form.bits - 2))

        stored_scale = self._draw_scale(block, form.scale_dtype, 1 if form.coarse else unit)
        scale = self._expand(stored_scale, block)
        if form.coarse:
            coarse = options["coarse_block"] = tuple(
                fine * count for fine, count in zip(block, form.coarse, strict=True)
            )
            options["coarse_scale"] = self._draw_scale(coarse, F32, unit)
            scale = scale * self._expand(options["coarse_scale"], coarse)

        shift = torch.zeros_like(scale)
        if form.shift:
            low = -(1 << form.bits - 1) if form.code == "int" else 0
            points = torch.randint(low, low + (1 << form.bits), stored_scale.shape, **self.random)
            points = points if form.code in ("int", "uint") else points % 2
        if form.shift == "zero_point":
            options["zero_point"] = self._place(points.to(torch.int8 if low else torch.uint8))
            shift = -scale * self._expand(options["zero_point"], block)
        elif form.shift:
            dtype = form.scale_dtype if form.scale_dtype in FLOATS else F32
            options["shift"] = self._place((-points * stored_scale.float()).to(dtype))
            shift = self._expand(options["shift"], block)
            if form.coarse:
                options["coarse_shift"] = self._draw_scale(coarse, F32, unit)
                shift = shift * self._expand(options["coarse_shift"], coarse)

        self.stored = scale * values + shift
        self.stored_for_integers = self.stored
        if table is not None and table.is_floating_point() and form.activations != "float":
            self.stored_for_integers = scale * rounded_table(table)[codes.long()] + shift
        self.mode = {"activations": form.activations, "input_act": form.input_act}
        self.columns = 2 * k if form.input_act == "swiglu" else k  # of x
        self.magnitude = (scale * values).abs() + shift.abs()
        self.w = self._wrap(codes, stored_scale, table, options)

    def _place(self, tensor):
        return embed(tensor, offset=int(self.form.rows == "offset"))

    def _expand(self, grid, block):
        rows = torch.arange(self.n, device=self.device) // block[0]
        columns = torch.arange(self.k, device=self.device) // block[1]
        return grid.float().double()[rows][:, columns]

    def _draw_codes(self):
        form, shape = self.form, (self.n, self.k)
        if form.code in ("e4m3", "e5m2"):
            values = (64 * torch.randn(shape, **self.random)).clamp(-448, 448)
            values = values.to(E4M3 if form.code == "e4m3" else E5M2)
            return values.view(torch.uint8), values.double(), None
        count = 1 << form.bits
        codes = torch.randint(count, shape, dtype=torch.uint8, **self.random)
        if form.code == "table":
            table = torch.randn(count, **self.random)
            table = (table * 8).round() / 8 if self.exact else table
            table = (table * 40).clamp(-127, 127) if form.table_dtype == torch.int8 else table
            table = self._place(table.to(form.table_dtype))
            return codes, table.double()[codes.long()], table
        values = codes.double()
        return codes, values - count * (values >= count / 2) * (form.code == "int"), None

    def _draw_scale(self, block, dtype, unit):
        shape = (math.ceil(self.n / block[0]), math.ceil(self.k / block[1]))
        if self.exact or dtype in (E8M0, torch.int8, torch.uint8):
            scale = 2.0 ** torch.randint(3, shape, **self.random)
            unit = 2.0 ** round(math.log2(unit))
        else:
            scale = 0.5 + torch.rand(shape, **self.random)
        if dtype not in (E8M0, torch.uint8):  # some formats store negative scales
            scale = torch.where(torch.rand(shape, **self.random) < 0.25, -scale, scale)
        return self._place((scale * unit if dtype in (*FLOATS, E8M0) else scale).to(dtype))

    def _draw_transform(self):
        kind, k = self.form.transform, self.k
        self.steps = {}
        if kind in ("orbit", "gather"):
            self.steps["gather"] = torch.randperm(k, **self.random)
        if kind == "orbit":
            signs = torch.randint(2, (k,), dtype=torch.int8, **self.random) * 2 - 1
            self.steps.update(column_scale=signs, rotation="hadamard", block=min(k & -k, 65536))
        if kind == "column_scale":
            self.steps["column_scale"] = (0.5 + torch.rand(k, **self.random)).to(F16)
        if kind == "convrot":
            block = next(block for block in (256, 64, 16, 4, 1) if k % block == 0)
            self.steps.update(rotation="convrot", block=block)
        if self.form.rotation_block:
            self.steps["block"] = self.form.rotation_block
        return bitroof.Transform(**self.steps) if kind else None

    def _wrap(self, codes, scale, table, options):
        form = self.form
        is_fp8 = form.code in ("e4m3", "e5m2")
        packed = codes.flatten() if form.rows == "flat" and not is_fp8 else codes
        packed = packed if form.bits == 8 else pack_bits(packed, form.bits)
        padding = {"aligned": -packed.shape[-1] % 16, "offset": 3}.get(form.rows, 0)
        packed = embed(packed, int(form.rows == "offset"), padding)
        if is_fp8:
            return bitroof.Weight.fp8(packed, scale, form.code, **options)
        options.update(bits=form.bits, shape=(self.n, self.k))
        if form.code == "table":
            return bitroof.Weight.codebook(packed, scale, table, **options)
        return bitroof.Weight.affine(packed, scale, signed=form.code == "int", **options)

    def draw(self, *shape, dtype):
        """An input or a bias, between NaNs."""
        values = torch.randn(shape, **self.random)
        if self.exact:
            values = values.round()
        elif self.form.scale_dtype in (E4M3, torch.int8, torch.uint8) and not self.form.coarse:
            values = values / 64  # these scales cannot be small, and float16 must hold the result
        return self._place(values.to(dtype))

    def transformed(self, x):
        z = x.double()
        if "gather" in self.steps:
            z = z[..., self.steps["gather"]]
        z = z * self.steps.get("column_scale", 1)
        if "rotation" in self.steps:
            z = rotate(z, self.steps["rotation"], self.steps["block"])
        return z

    @functools.cached_property
    def dense(self):
        """The weight in the model's own basis."""
        rows = self.stored
        if "rotation" in self.steps:
            rows = rotate(rows, self.steps["rotation"], self.steps["block"])
        rows = rows * self.steps.get("column_scale", 1)
        return rows[:, self.steps["gather"].argsort()] if "gather" in self.steps else rows

    def quantized_rows(self, x):
        z = self.transformed(activate(x, self.form.input_act))
        mixed = "rotation" in self.steps or self.form.input_act is not None
        return QuantizedRows.of(z, self.form.activations, mixed=mixed)

    def label(self, kernel, x):
        return f"{kernel}: {self.form}, W {self.n}x{self.k}, x {list(x.shape)} {x.dtype}"

    def check(self, results, x, bias=None):
        """Holds each of {kernel: y} to the bounds of docs/formats.md."""
        offset = self.stored.new_zeros(self.n) if bias is None else bias.double()
        if self.form.activations == "float":
            self._check_float(results, x, offset)
        else:
            self._check_quantized(results, x, offset)

    def _check_quantized(self, results, x, offset):
        rows, stored = self.quantized_rows(x), self.stored_for_integers
        expected = rows.values @ stored.T + offset
        magnitude = self.magnitude + (stored - self.stored).abs()
        # Tensor cores keep about 13 bits of a sum of FP8 products, until it is promoted.
        short_sums = self.form.activations == "fp8" and x.is_cuda
        factor = 2**-8 if short_sums else (8 + math.sqrt(self.k)) * EPS32 + rows.scale_error
        # A GPU may widen the codes of both sides, and scale each group's, in float16.
        widened = x.is_cuda and self.w.tensors.scale.shape[1] > 1
        factor += 2 * torch.finfo(F16).eps if widened else 0
        doubt = rows.doubt @ magnitude.T + EPS32 * offset.abs()
        bound = factor * (rows.values.abs() @ magnitude.T) + (1 + factor) * doubt
        for kernel, y in results.items():
            assert_within(y, expected, bound, self.label(kernel, x))
            if (
                short_sums or widened
            ) and y.numel() >= 256:  # where that bound would hide a wrong term
                terms = (rows.values.square() @ magnitude.square().T).sum().sqrt()
                rounding = (
                    torch.finfo(y.dtype).eps / 2 * (expected.abs() + torch.finfo(y.dtype).tiny)
                )
                allowed = 2**-9 * terms + (doubt + rounding).norm()
                assert (y - expected).norm() <= allowed, self.label(kernel, x)

    def _check_float(self, results, x, offset):
        activated = activate(x, self.form.input_act)
        z = self.transformed(activated)
        expected = z @ self.stored.T + offset
        limits = torch.finfo(x.dtype)
        factor = 2 * limits.eps + (8 + math.sqrt(self.k)) * EPS32
        if self.exact:
            factor = EPS32 * (16 + math.sqrt(self.k) if self.form.code in ("e4m3", "e5m2") else 1)
        bound = factor * (z.abs() @ self.magnitude.T) + EPS32 * offset.abs()
        if self.steps or self.form.input_act:  # rounding z may underflow, and rotating it cancel
            floor = limits.tiny * limits.eps + 8 * EPS32 * z.abs().amax(-1, keepdim=True)
            bound += floor * self.magnitude.sum(1)
        for kernel, y in results.items():
            label = self.label(kernel, x)
            assert_within(y, expected, bound, label)
            if y.numel() >= 1024 and self.k >= 32 and not self.exact:
                self._check_rms(y, expected, activated.to(x.dtype), z, offset, label)

    def _check_rms(self, y, expected, x, z, offset, label):
        error = (y - expected).norm()
        if x.dtype == y.dtype == F32:
            terms = (z.square() @ self.magnitude.square().T + offset.square()).sum().sqrt()
            assert error <= (2 + math.sqrt(self.k) / 2) * EPS32 * terms, label
        elif x.dtype == y.dtype and self.form.scale_dtype in FLOATS:
            baseline = (x.double() @ self.dense.to(x.dtype).double().T + offset).to(x.dtype)
            ratio = error / (baseline - expected).norm()
            assert ratio <= 1.5, f"{label}: the RMS error is {ratio:.2f} times the baseline's"

    def verify(self, backend, x, bias=None, **options):
        results = backend.results(x, self.w, bias, **self.mode, **options)
        self.check(results, x, bias)
        return results


def assert_within(y, expected, bound, label=""):
    """Every element of y is within `bound` of `expected`, before one rounding to y's dtype."""
    assert y.shape == expected.shape, label
    limits = torch.finfo(y.dtype)
    allowed = bound + limits.eps / 2 * (expected.abs() + bound + limits.tiny)
    wrong = ~((y.double() - expected).abs() <= allowed)
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{label}: {int(wrong.sum())} of {wrong.numel()} elements are wrong; at {first}, "
            f"got {y[first].item()} for {expected[first].item()} +- {allowed[first].item():.3g}"
        )


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
