"""The `bitroof` command. Each subcommand imports what it needs only once it is chosen."""

import argparse
import math
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

from bitroof.bench import settings
from bitroof.terminal import first_line, printable

FAILURE = 1
BAD_USAGE = 2
INTERRUPTED = 130

CHECKPOINT = "a safetensors or GGUF file, a folder, or a hub name"

Value = TypeVar("Value")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_USAGE, f"{self.prog}: error: {printable(message)}\n")


def _one(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """Keeps the parser's own message, which argparse would replace with "invalid value"."""

    def convert(text: str) -> Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return convert


def _add_list(
    parser: argparse._ActionsContainer,
    *names: str,
    parse: Callable[[str], object],
    metavar: str,
    help: str,
) -> None:
    """An option whose values are separated by spaces or commas, and which may be repeated."""

    class Extend(argparse.Action):
        def __call__(
            self, _: object, namespace: argparse.Namespace, groups: object, name: object = None
        ) -> None:
            assert isinstance(groups, list)
            values = [value for group in groups for value in group]
            setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or []), *values])

    split = _one(lambda text: [parse(part) for part in text.split(",")])
    parser.add_argument(*names, nargs="+", type=split, action=Extend, metavar=metavar, help=help)


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"must be a positive number; got {text!r}")
    return float(text)


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ValueError(f"must be a positive integer below 2^31; got {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"must be a whole number; got {text!r}")
    return int(text)


def _peer(text: str) -> str:
    if text not in (*settings.PEERS, "none"):
        raise ValueError(f"a peer must be one of {', '.join(settings.PEERS)} or none; got {text!r}")
    return text


def _output(*suffixes: str) -> Callable[[str], Path]:
    """Checked now, so that a long run does not end by finding nowhere to write."""

    def parse(text: str) -> Path:
        path = Path(text)
        # The result replaces the file, which must never happen to a device or a pipe.
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise ValueError(f"must be a regular file in an existing folder; got {text!r}")
        if suffixes and path.suffix.lower() not in suffixes:
            raise ValueError(f"must end in {', '.join(suffixes)}; got {text!r}")
        return path.resolve()

    return _one(parse)


def _add_device_options(parser: Parser, activations: bool = True) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU, if bitroof has one)")
    if activations:
        parser.add_argument("--dtype", choices=settings.DTYPES, help="of the activations")
    parser.add_argument("--threads", type=_one(_count), help="CPU threads (default: torch's)")


def _add_plan_as(parser: Parser) -> None:
    parser.add_argument("--plan-as", metavar="sm_NN", help="choose kernels as this GPU would")


def _add_selftest_options(parser: Parser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: all that bitroof can use)")
    _add_plan_as(parser)
    parser.set_defaults(run=_selftest)


def _add_bench_options(parser: Parser) -> None:
    layers = parser.add_mutually_exclusive_group()
    _add_list(
        layers,
        "--set",
        parse=settings.parse_set,
        metavar="NAME[:M]",
        help=f"named layers: {', '.join(settings.SETS)} (default: decode on a GPU, else cpu)",
    )
    _add_list(layers, "--shapes", parse=settings.parse_shape, metavar="NxK", help="other layers")
    _add_list(
        parser,
        "--rows",
        parse=settings.parse_rows,
        metavar="M",
        help="row counts, such as 1,16 or 1-512 or 32-512:32 (default: the set's own)",
    )
    _add_list(
        parser,
        "--formats",
        "--format",
        parse=settings.parse_format,
        metavar="FORMAT",
        help="NAME[:gSIZE][:norot][+MODE], where NAME is one of bitroof.quantize's, fp8-block, or "
        "table1 to table8 for a codebook with group scales, and MODE is that of the activations "
        f"(default: {settings.FEW_ROW_FORMATS}; from 4096 rows on a GPU, "
        f"{settings.MANY_ROW_FORMATS})",
    )
    parser.add_argument(
        "--lora",
        type=_one(settings.parse_adapters),
        metavar="COUNTxRANK",
        help="also time each call with these adapters, such as 4x32",
    )
    _add_list(
        parser,
        "--peers",
        parse=_peer,
        metavar="PEER",
        help=f"{', '.join(settings.PEERS)} or none (default: all that are installed)",
    )
    _add_device_options(parser)
    parser.add_argument("--kernel", help="force this kernel; `bitroof info` lists them")
    _add_plan_as(parser)
    parser.add_argument(
        "--between", action="store_true", help="run an elementwise kernel before each layer"
    )
    parser.add_argument("--no-host", action="store_true", help="leave out the host time per call")
    parser.add_argument(
        "--footprint",
        type=_one(_positive),
        metavar="MB",
        help="size of the copies of each weight (default: 300 on a GPU, 160 on the CPU)",
    )
    parser.add_argument(
        "--seconds",
        type=_one(_positive),
        help="time spent on each figure not from a graph (default: 0.1 on a GPU, else 0.35)",
    )
    parser.add_argument("--json", type=_output(), metavar="FILE", help="write every result here")
    parser.add_argument(
        "--plot", type=_output(".png", ".svg", ".pdf"), metavar="FILE", help="plot time against M"
    )
    parser.set_defaults(run=_bench)


def _add_demo_options(parser: Parser) -> None:
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a causal language model's Hugging Face name or folder (default: %(default)s)",
    )
    _add_list(
        parser,
        "--format",
        "--formats",
        parse=str,
        metavar="FORMAT",
        help="names that bitroof.quantize takes (default: int8 fp8 int4 orbit4)",
    )
    parser.add_argument("--prompt", default="Explain in a few sentences why the sky is blue.")
    parser.add_argument(
        "--tokens", type=_one(_count), default=64, help="most to generate (default: %(default)s)"
    )
    _add_device_options(parser)
    parser.set_defaults(run=_demo)


def _add_inspect_options(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help=CHECKPOINT)
    parser.add_argument("--tensors", action="store_true", help="also list every tensor")
    parser.set_defaults(run=_inspect)


def _add_quantize_options(parser: Parser) -> None:
    parser.add_argument("input", metavar="IN", help=CHECKPOINT)
    parser.add_argument(
        "output", type=_output(".safetensors", ".sft"), metavar="OUT", help="a safetensors file"
    )
    parser.add_argument(
        "--format",
        required=True,
        help="int8, int8-convrot, fp8, fp8-e5m2, fp8-tensor, int2 to int7, or orbit1 to orbit8",
    )
    parser.add_argument(
        "--group-size", type=_one(_count), metavar="N", help="weights that share a scale"
    )
    parser.add_argument("--seed", type=_one(_seed), default=0, help="of the orbit rotation")
    _add_list(
        parser,
        "--skip",
        parse=str,
        metavar="PATTERN",
        help="modules to leave dense, besides embeddings, lm_head and routers",
    )
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    _add_device_options(parser, activations=False)
    parser.set_defaults(run=_quantize)


def _choose_device(options: argparse.Namespace) -> tuple[str, str]:
    import torch

    from bitroof.devices import choose_device

    if options.threads:
        torch.set_num_threads(options.threads)
    return choose_device(options.device)


def _info(_: argparse.Namespace) -> int:
    from bitroof.info import print_info

    print_info()
    return 0


def _selftest(options: argparse.Namespace) -> int:
    from bitroof.devices import choose_device, usable_devices
    from bitroof.selftest import run_selftest

    devices = usable_devices() if options.device is None else [choose_device(options.device)[0]]
    return 0 if run_selftest(devices, options.plan_as) else FAILURE


def _bench(options: argparse.Namespace) -> int:
    from bitroof.bench.command import run_bench
    from bitroof.devices import native_dtype

    device, reason = _choose_device(options)
    sets = options.set or [settings.SETS["cpu" if device == "cpu" else "decode"]]
    workload = settings.choose_workload(sets, options.shapes or (), options.rows or ())
    formats = options.formats or settings.default_formats(workload, device)
    chosen = settings.Settings(
        workload,
        tuple(dict.fromkeys(formats)),
        device,
        options.dtype or native_dtype(device),
        tuple(name for name in settings.PEERS if name in (options.peers or settings.PEERS)),
        options.kernel,
        options.between,
        host=not options.no_host,
        footprint_bytes=options.footprint and math.ceil(options.footprint * 1e6),
        seconds=options.seconds or (settings.Settings.seconds if device == "cpu" else 0.1),
        lora=options.lora,
        plan_as=options.plan_as,
    )
    return 0 if run_bench(chosen, reason, options.json, options.plot) else FAILURE


def _demo(options: argparse.Namespace) -> int:
    from bitroof.demo import Demo, run_demo

    device, reason = _choose_device(options)
    formats = tuple(dict.fromkeys(options.format or ("int8", "fp8", "int4", "orbit4")))
    demo = Demo(options.model, formats, options.prompt, options.tokens, device, options.dtype)
    run_demo(demo, reason)
    return 0


def _inspect(options: argparse.Namespace) -> int:
    from bitroof.checkpoints.inspect_command import run_inspect

    run_inspect(options.file, options.tensors)
    return 0


def _quantize(options: argparse.Namespace) -> int:
    from bitroof.checkpoints.quantize_command import Job, run_quantize

    job = Job(
        options.input,
        options.output,
        options.format,
        options.group_size,
        options.seed,
        options.skip or (),
        _choose_device(options)[0],
        options.force,
    )
    # Like Ctrl-C, a request to terminate then unwinds, which removes the draft.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_quantize(job)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def make_parser() -> Parser:
    parser = Parser(prog="bitroof", description="Low-bit linear layers for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> Parser:
        return commands.add_parser(name, help=summary, description=summary)

    add("info", "show the version, the build, the devices and the kernels").set_defaults(run=_info)
    _add_selftest_options(add("selftest", "check every kernel that this machine can run"))
    _add_bench_options(add("bench", "check and time bitroof beside dense layers and its peers"))
    _add_demo_options(add("demo", "quantize a language model and compare it with the original"))
    _add_inspect_options(add("inspect", "show what a checkpoint holds"))
    _add_quantize_options(add("quantize", "quantize a checkpoint, one tensor at a time"))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except KeyboardInterrupt:
        return INTERRUPTED
    except (ValueError, OSError, ImportError, RuntimeError, MemoryError) as error:
        print(f"bitroof {options.command}: error: {first_line(error)}", file=sys.stderr)
        return FAILURE
