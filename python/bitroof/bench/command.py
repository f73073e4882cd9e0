"""Runs a benchmark for the command line, and delivers its results however it ends."""

import importlib.util
import sys
from pathlib import Path

from bitroof.bench.runner import Runner
from bitroof.bench.settings import Settings
from bitroof.bench.tables import render
from bitroof.terminal import make_console


def run_bench(
    settings: Settings, device_reason: str, json_path: Path | None, plot_path: Path | None
) -> bool:
    """Whether bitroof ran, and was right wherever it did."""
    if plot_path and importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")
    runner = Runner(settings)
    report = runner.report
    console = make_console()
    console.print(f"Running on {settings.device} ({device_reason})")

    def save() -> None:
        # A run that measured nothing must not replace an earlier run's file.
        if json_path and report.results:
            report.write_json(json_path)

    try:
        with make_console(sys.stderr).status("starting", refresh_per_second=1) as status:

            def announce(step: str) -> None:
                save()  # a run that is killed leaves the layers that it finished
                status.update(step)

            runner.run(announce)
    finally:
        for part in render(report):
            console.print(part)
        save()

    if plot_path:
        from bitroof.bench.plot import write_plot

        write_plot(report, plot_path)
    if not report.bitroof_statuses() - {"unsupported"}:
        raise ValueError(f"--kernel {settings.kernel} can run none of these cases")
    return not report.bitroof_is_faulty()
