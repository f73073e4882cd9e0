"""Runs the benchmark on tiny layers, on the GPU if there is one. No test judges a time."""

import json
import math
import time
from dataclasses import replace

import pytest
import torch

import bitroof
import bitroof.testing
from bitroof import cli
from bitroof.bench import ceilings, check, own, peers, runner, settings, summaries, tables, timing
from bitroof.bench.ceilings import Ceilings, measure_ceilings
from bitroof.bench.plot import curves_by_format
from bitroof.bench.results import Report, Result
from bitroof.bench.sample import make_sample
from bitroof.bench.settings import Shape, parse_format
from bitroof.devices import choose_device
from bitroof.files import replacing

DEVICE = choose_device(None)[0]
FORMATS = (
    "int2 int3:g32 int4 int8 int8-convrot int8-convrot:norot fp8 fp8-e5m2 fp8-block fp8-block:g32 "
    "orbit1 orbit3 orbit4:norot table4 table3:g16"
)
QUICK = "--shapes 64x256 --rows 1 --formats int4 --peers torch --footprint 0.1 --seconds 0.001"


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Gives the exit status, the text and the JSON. `changes` replace the quick options."""
    monkeypatch.setattr(runner, "measure_ceilings", lambda *_: Ceilings(1e9, 1e10))
    monkeypatch.setattr(timing, "CPU_SAMPLE_SECONDS", 1e-5)

    def run(changes="--no-host"):
        options = {part.split()[0]: part for part in f"{QUICK} {changes}".split("--")[1:]}
        arguments = " ".join(f"--{part}" for part in options.values()).split()
        path = tmp_path / "results.json"
        status = cli.main(["bench", *arguments, "--json", str(path)])
        return status, "".join(capsys.readouterr()), json.loads(path.read_text())

    return run


def of(report, contender):
    return [result for result in report["results"] if result["contender"] == contender]


def replace_peer(monkeypatch, change):
    """Makes the peer named torch `change` its own layer."""
    peer = peers.PEERS["torch"]
    changed = replace(peer, adapter=lambda sample: change(peer.adapter(sample)))
    monkeypatch.setitem(peers.PEERS, "torch", changed)


def test_every_format_is_checked_and_timed(bench):
    status, text, report = bench(
        f"--formats {FORMATS} --shapes 64x256 33x144 --rows 1,19 --no-host"
    )
    assert status == 0, text
    assert report["complete"]
    assert report["environment"]["torch"] == torch.__version__
    ours = of(report, "bitroof")
    assert len(ours) == len(FORMATS.split()) * 2 * 2
    for result in ours + of(report, "dense"):
        assert result["status"] == "ok", result
        assert 0 < result["error"] < result["tolerance"]
        assert result["us"] > 0
        assert result["copies"] * result["weight_bytes"] >= 100_000
        assert result["method"] in (["clock"] if DEVICE == "cpu" else ["graph", "events"])
    for result in ours:
        assert result["kernel"] in bitroof.testing.kernels(DEVICE)
        assert result["kernel"] in text
    assert {result["status"] for result in of(report, "torch")} == {"ok", "unsupported"}
    assert max(map(len, text.splitlines())) <= 100


def test_modes_their_parts_adapters_and_errors(bench):
    formats = "int8-convrot+int8 int8+int8 orbit2+orbit4 fp8+fp8 fp8-block+fp8 int4+int8 int8"
    status, text, report = bench(f"--formats {formats} --rows 24,513 --lora 2x8 --peers int_mm")
    assert status == 0, text
    for name, count in {"bitroof": 14, "lora": 14, "quantizer": 12, "product": 12}.items():
        assert [result["status"] for result in of(report, name)] == ["ok"] * count, text
    assert sum(result["status"] == "ok" for result in of(report, "int_mm")) == 4, text
    errors = {entry["format"]: entry for entry in report["accuracy"]}
    assert errors["int8"]["normal"] < errors["int8+int8"]["normal"] < errors["fp8+fp8"]["normal"]
    assert errors["int8-convrot+int8"]["outliers"] < errors["int8+int8"]["outliers"] / 2
    assert 0.08 < errors["orbit2+orbit4"]["normal"] < 0.11  # Lloyd-Max at 4 bits loses 9.7%
    assert 0.3 < errors["orbit2+orbit4"]["normal_total"] < 0.4  # and at 2 bits, 34%
    assert max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize("format", ["int8+int8", "fp8+fp8", "orbit4+orbit4"])
def test_one_wrong_code_of_the_quantizer_fails_the_run(bench, monkeypatch, format):
    def wrong(*arguments, right=bitroof.quantize_activations):
        rows = right(*arguments)
        rows.codes.view(torch.uint8)[-1, rows.codes[-1].float().argmax()] -= 4
        return rows

    monkeypatch.setattr(bitroof, "quantize_activations", wrong)
    status, text, _ = bench(f"--formats {format} --rows 5 --no-host")
    assert status == 1
    assert "WRONG quantizer" in text


def test_summaries_take_geometric_means_and_count_three_bytes_an_element():
    times = {
        "bitroof": (100, 400),
        "quantizer": (10, 10),
        "product": (80, 320),
        "lora": (150, 440),
        "dense": (100, 1600),
        "comfy": (900, 400),
    }
    results = [
        Result("int8+int8", n, 1000, 1000, name, us=us)
        for name, pair in times.items()
        for n, us in zip((1000, 2000), pair, strict=True)
    ]
    report = Report({}, {"formats": ["int8+int8"], "dtype": "bf16"}, {}, {}, results)
    speedups, parts = (
        {column.header: next(iter(column.cells)) for column in table(report).columns}
        for table in (summaries.speedups, summaries.parts)
    )
    assert speedups == {"format": "int8+int8", "dense": "2.00x", "least": "1.00x", "comfy": "3.00x"}
    assert (parts["GB/s"], parts["TOP/s"], parts["lora"]) == ("300", "25", "+50%")


@pytest.mark.parametrize("dtype", settings.DTYPES)
def test_torch_agrees_on_the_same_codes(bench, dtype):
    options = f"--dtype {dtype} --formats int4 int4:g32 int8 --rows 3,600 --no-host"
    status, text, report = bench(options)
    assert status == 0, text
    for result in of(report, "torch"):
        refused = DEVICE != "cpu" and dtype != "bf16" and result["format"] != "int8"
        assert result["status"] == ("unsupported" if refused else "ok"), result


def test_the_roofline_is_the_slower_of_memory_and_arithmetic(bench):
    _, _, report = bench("--rows 1,100 --dtype f16 --no-host")
    one, hundred = of(report, "dense")
    assert one["roofline_us"] == pytest.approx((64 * 256 + 64 + 256) * 2 / 1e3)
    assert hundred["roofline_us"] == pytest.approx(2 * 100 * 64 * 256 / 1e4)


@pytest.mark.parametrize("damage", [math.nan, math.inf, 9.0])
def test_one_wrong_element_of_bitroof_fails_the_run(bench, monkeypatch, damage):
    def wrong(x, weight, right=bitroof.linear, **options):
        y = right(x, weight, **options)
        y[-1, -1] = damage
        return y

    monkeypatch.setattr(bitroof, "linear", wrong)
    status, text, report = bench("--rows 5 --no-host")
    (result,) = of(report, "bitroof")
    assert (status, result["status"], result["us"]) == (1, "wrong", None)
    assert "WRONG bitroof" in text


def test_the_check_notices_a_dropped_group_in_the_last_slab(monkeypatch):
    monkeypatch.setattr(check, "SLAB_ELEMENTS", 2 * 4096)
    torch.manual_seed(0)
    x, weight = torch.randn(5, 4096).bfloat16(), torch.randn(64, 4096)
    limit = check.tolerance(torch.bfloat16, check.OWN_ROUNDINGS)
    y = (x.float() @ weight.T).bfloat16()
    assert check.worst_error(y, x, weight) < limit
    assert check.worst_error(y[:1], x, weight) == math.inf
    y[-1] = x[-1, 16:].float() @ weight[:, 16:].T
    assert check.worst_error(y, x, weight) > limit


def explode(*_):
    raise AssertionError("no [bold]kernel\nfor this")


@pytest.mark.parametrize(
    ("change", "outcome", "words"),
    [
        (explode, "failed", "FAILED torch: AssertionError: no [bold]kernel (int4 64x256 M=2)"),
        (lambda layer: replace(layer, function=explode), "failed", "no [bold]kernel"),
        (lambda layer: replace(layer, reference=-layer.reference), "wrong", "WRONG torch"),
        (lambda layer: replace(layer, most_rows=1), "unsupported", "not run above M=1"),
    ],
)
def test_a_peer_in_trouble_is_reported_and_the_run_goes_on(
    bench, monkeypatch, change, outcome, words
):
    replace_peer(monkeypatch, change)
    status, text, report = bench("--rows 2 --no-host")
    (result,) = of(report, "torch")
    assert (status, result["status"], result["us"]) == (0, outcome, None)
    assert words in text
    assert of(report, "bitroof")[0]["us"] > 0


def test_a_missing_peer_is_reported(bench, monkeypatch):
    missing = peers.Peer(explode, "bitroof_no_such_peer", "its-package", ("cpu", "cuda"))
    monkeypatch.setitem(peers.PEERS, "humming", missing)
    status, text, report = bench("--peers humming --no-host")
    assert status == 0
    assert "humming: not installed (pip install its-package)" in text
    assert list(report["absent_peers"]) == ["humming"]


def test_an_interrupted_run_keeps_what_it_measured(bench, monkeypatch):
    def interrupt_the_second(layer):
        if len(layer.reference) == 128:
            raise KeyboardInterrupt
        return layer

    replace_peer(monkeypatch, interrupt_the_second)
    status, text, report = bench("--shapes 64x256 128x256 --no-host")
    assert (status, report["complete"]) == (130, False)
    assert [result["n"] for result in of(report, "bitroof")] == [64]
    assert "did not finish" in text


def test_a_forced_kernel_is_the_one_that_runs(bench):
    def planned(options):
        return [result["kernel"] for result in of(bench(f"{options} --no-host")[2], "bitroof")]

    (general,) = planned("--shapes 33x145 --formats orbit5:norot --rows 40")
    assert planned(f"--kernel {general} --formats int4 int8") == [general, general]


def test_between_host_and_plot(bench, tmp_path):
    status, text, report = bench(f"--between --rows 1-3 --plot {tmp_path / 'time.png'}")
    assert status == 0, text
    assert all(result["between_us"] > 0 for result in of(report, "bitroof"))
    assert [(host["format"], host["bias"]) for host in report["host"]] == [
        ("int4", False),
        ("int4", True),
    ]
    assert "nn.Linear" in text
    assert (tmp_path / "time.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["results.json", "time.png"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "results.json"
    path.write_text("old")

    def write():
        with replacing(path) as draft:
            draft.write_text("half")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write()
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("format", FORMATS.split())
def test_a_sample_is_near_its_original_and_its_copies_share_nothing(format):
    torch.manual_seed(0)
    original = torch.randn(40, 320, dtype=torch.bfloat16)
    sample = make_sample(original, parse_format(format), (1,))
    dense = sample.stored @ sample.rotate(torch.eye(320)).T
    torch.testing.assert_close(dense, sample.weight.dequantize(torch.float32))
    assert sample.rotated == (format in ("int8-convrot", "orbit1", "orbit3"))
    if not format.endswith(":norot"):
        error = (dense - original).norm() / original.float().norm()
        assert error < max(2.2 * 0.5**sample.bits, 0.06)
    copies = own.whole_call(sample).copies(3)
    assert len({copy.args[0].tensors.codes.data_ptr() for copy in copies}) == 3


def test_a_race_takes_turns_and_gives_medians_per_call(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def trial(name, durations, calls):
        def run():
            order.append(name)
            now[0] += durations.pop()

        return timing.Trial(run, calls, samples=len(durations))

    trials = [trial("a", [8, 100, 4], calls=2), trial("b", [1, 2, 3, 3, 50, 60], calls=1)]
    assert timing.race(trials, torch.device("cpu")) == [4, 3]
    assert "".join(order) == "babbabbab"


def test_ceilings_count_the_bytes_and_operations_that_were_timed(monkeypatch):
    monkeypatch.setattr(ceilings, "cache_defeating_bytes", lambda _: 8000)
    monkeypatch.setattr(ceilings, "race", lambda trials, _: [1.0] * len(trials))
    measured = measure_ceilings(torch.device("cpu"), torch.float32)
    assert measured == Ceilings(bytes_per_second=8008, flops=2 * 512**3)


def test_rows_replace_a_sets_own():
    sets = [settings.parse_set(text) for text in ("diffusion", "decode:256", "cpu")]
    usual = settings.choose_workload(sets, (), ())
    assert usual[Shape(3072, 3072)] == (4608,)
    assert usual[Shape(6144, 4096)] == (256,)
    assert usual[Shape(4096, 4096)] == (1, 16, 256, 512)
    given = settings.choose_workload(sets, (), [range(7, 9), range(1, 8, 6)])
    assert given == dict.fromkeys(usual, (1, 7, 8))


def test_sums_take_the_best_comparable_peer_of_each_layer():
    times = {
        "bitroof": (10, 30),
        "dense": (5, 5),
        "torch": (20, 90),
        "humming": (50, 60),
        "scaled_mm": (1, 1),
        "gemlite": (None, 70),
    }
    results = [
        Result("fp8", n, 8, 1, name, "ok" if us else "unsupported", us=us, roofline_us=5)
        for name, pair in times.items()
        for n, us in zip((8, 16), pair, strict=True)
    ]
    results = [replace(r, caveat="other") if r.contender == "scaled_mm" else r for r in results]
    report = Report({}, {"formats": ["fp8"]}, {}, {}, results)
    table = tables._sums(tables.by_case(report), results)
    assert {column.header: next(iter(column.cells)) for column in table.columns} == {
        "format": "fp8",
        "M": "1",
        "bitroof": "40.0",
        "roof": "25%",
        "dense": "10.0",
        "torch": "110.0",
        "scaled_mm": "2.00*",
        "humming": "110.0",
        "gemlite": "-",
        "best": "80.0",
        "lead": "2.00x",
    }
    (worst,) = tables._worst_against_dense(tables.by_case(report))
    assert worst == "fp8 takes at most 6.00x the dense layer's time, at 16x8 M=1"
    curves = curves_by_format(report)["fp8"]
    assert (curves["bitroof"], curves["roofline"]) == ([(1, 40)], [(1, 10)])
    assert "gemlite" not in curves
