"""The formats, views and sweeps that the tests of kernels share."""

import itertools
from dataclasses import replace

from hypothesis import HealthCheck, settings

from reference import F32, FLOATS, Case

CODES = [
    *itertools.product(("uint", "int", "table"), range(1, 9)),
    ("e4m3", 8),
    ("e5m2", 8),
]


def size(backend, cpu, cuda):
    return cuda if backend.device == "cuda" else cpu


def sweep(backend, form, n, k, rows, dtypes=FLOATS):
    """Ordinary values at each M and dtype; then exact ones, which the smallest slip upsets."""
    case = Case(form, n, k, backend.device)
    for m, dtype in itertools.product(rows, dtypes):
        case.verify(backend, case.draw(m, case.columns, dtype=dtype), case.draw(n, dtype=dtype))
    if form.activations != "float" or form.input_act:  # rounding y would hide a slip
        for m, dtype in zip(rows, itertools.cycle(dtypes)):
            case.verify(backend, case.draw(m, case.columns, dtype=dtype), out_dtype=F32)
    elif form.transform is None and not (form.coarse and form.shift == "shift"):
        shift = form.shift if form.code in ("int", "uint") else None
        case = Case(replace(form, shift=shift), n, k, backend.device, exact=True)
        for m, dtype in zip(rows, itertools.cycle(dtypes)):
            case.verify(backend, case.draw(m, k, dtype=dtype), out_dtype=F32)


VIEWS = {
    "contiguous": lambda draw, m, k: draw(m, k),
    "every second row": lambda draw, m, k: draw(2 * m, k)[::2],
    "column slice": lambda draw, m, k: draw(m, k + 24)[:, 8 : k + 8],
    "odd column slice": lambda draw, m, k: draw(m, k + 3)[:, 1 : k + 1],
    "every second column": lambda draw, m, k: draw(m, 2 * k)[:, ::2],
    "transposed": lambda draw, m, k: draw(k, m).T,
    "one row repeated": lambda draw, m, k: draw(1, k).expand(m, k),
    "4-D": lambda draw, m, k: draw(2, 1, m, k),
    "permuted 3-D": lambda draw, m, k: draw(m, 2, k).transpose(0, 1),
    "1-D": lambda draw, m, k: draw(k),
    "no rows": lambda draw, m, k: draw(m, k)[:0],
}


def seeded(examples):
    checks = list(HealthCheck)
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=checks,
        report_multiple_bugs=False,
        phases=["generate"],  # the message names the case, and shrinking on a GPU is slow
    )


def modes_for(form):
    if form.code in ("e4m3", "e5m2"):
        return ["fp8"]
    return ["int8", *(f"orbit{bits}" for bits in range(2, 9) if form.code == "table")]
