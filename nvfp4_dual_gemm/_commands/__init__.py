"""The command line. Each command is the `run` of the module named after it, imported on demand."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from nvfp4_dual_gemm import _jit
from nvfp4_dual_gemm._bench.shapes import LAYER_SUITES, Shape
from nvfp4_dual_gemm._commands import child
from nvfp4_dual_gemm._commands.bundle import ALONE


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success and 1 on any failure. Bad usage exits with 2."""
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    command = options.pop("command")
    if options.get("file") and options.get("source"):
        parser.error("FILE and --source each name a kernel: give one")
    if command == "check" and not options["emulate"] and (options["source"] or options["lenient"]):
        parser.error("--source and --lenient need --emulate")
    if command == "check":
        command = _kind_of_check(parser, options)
    if command == "cost" and options.pop("experts"):
        if options["file"] or options["source"]:
            parser.error("--experts takes no FILE or --source")
        command, options = "cost_experts", {"as_json": options["as_json"]}
    if command == "bench" and options["shapes"] and options["suite"] not in ("ranked", "models"):
        parser.error(f"--suite {options['suite']} takes no --shape")
    if command == "bench" and options["file"] and options["suite"] in LAYER_SUITES:
        parser.error(f"--suite {options['suite']} times the library, and takes no FILE")
    run = functools.partial(_status, lambda: _run(command, options))
    if file := options.get("file"):
        given = sys.argv[1:] if arguments is None else arguments
        return _status(lambda: child.isolated(file, given, run))
    return run()


def _kind_of_check(parser: argparse.ArgumentParser, options: dict[str, object]) -> str:
    """The module that runs it. The options that it does not take are removed."""
    if options["target"] and not options["emulate"]:
        parser.error("--target needs --emulate")
    if not options.pop("library"):
        return "check"
    for name in ("file", "source", "lenient"):
        if options.pop(name):
            parser.error("--library takes no FILE, --source or --lenient")
    return "check_library"


def _run(command: str, options: dict[str, object]) -> int:
    return 0 if import_module(f"{__name__}.{command}").run(**options) else 1


def _status(action: Callable[[], int]) -> int:
    try:
        return action()
    except (RuntimeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text).resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nvfp4-dual-gemm", description="silu(A @ B1.T) * (A @ B2.T) on NVFP4 operands."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    check = command("check", "compare a submission, or the library's kernels, with the reference")
    bench = command("bench", "check a submission, then time it beside its peers")
    cost = command("cost", "count what a Blackwell kernel does, with no GPU")
    tune = command("tune", "time every config on this GPU and rewrite the dispatch table")
    bundle = command("bundle", "write the builder and the contest's CUDA into submission.py")
    build = command("build", "compile the library's kernels beforehand, with or without a GPU")

    for each, parse, form, default in (
        (check, Shape.parse, "MxNxK[xL]", "the contest's 13"),
        (bench, Shape.parse_nonempty, "MxNxK[xL]", "those of the suite"),
        (tune, Shape.parse_one_batch, "MxNxK", "those in the table"),
    ):
        each.add_argument(
            "--shape",
            dest="shapes",
            action="append",
            type=parse,
            metavar=form,
            help=f"may be repeated (default: {default})",
        )
    bench.add_argument(
        "--suite",
        choices=("ranked", "models", *LAYER_SUITES, "build"),
        default="ranked",
        help="the contest's four ranked shapes (default), real models' shapes, the library's "
        "whole MLPs, expert layers, decoding steps or FP8 path, or a cold build",
    )
    counted = cost.add_mutually_exclusive_group(required=True)
    counted.add_argument("--shape", type=Shape.parse_one_batch, metavar="MxNxK")
    counted.add_argument(
        "--experts", action="store_true", help="count the library's grouped products instead"
    )
    for each in (check, bench, cost):
        each.add_argument(
            "file",
            nargs="?",
            type=_existing_file,
            metavar="FILE",
            help="a Python file that defines custom_kernel (default: our submission.py)",
        )
    check.add_argument("--emulate", action="store_true", help="run on an emulated B200")
    check.add_argument(
        "--library",
        action="store_true",
        help="check every operation and config of the library, by default on three small shapes",
    )
    check.add_argument("--target", help="the GPU to emulate, such as 120f (default: 100a)")
    for each in (check, cost):
        each.add_argument(
            "--source",
            type=_existing_file,
            metavar="FILE.cu",
            help="emulate this file's dual_gemm_entry in place of our kernel",
        )
    check.add_argument(
        "--lenient",
        action="store_true",
        help="only warn of departures from the PTX manual that B200s are known to tolerate",
    )
    for each in (bench, cost):
        each.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    bundle.add_argument("--check", action="store_true", help="write nothing; fail if it is stale")
    bundle.add_argument(
        "--target", choices=ALONE, help="keep that GPU's kernel alone, with every comment"
    )
    bundle.add_argument("--output", type=Path, metavar="FILE", help="(default: submission.py)")
    build.add_argument(
        "--target",
        dest="targets",
        action="extend",
        nargs="+",
        choices=_jit.ALL_TARGETS,
        help="one or more (default: this GPU's)",
    )
    build.add_argument("--output", type=Path, metavar="FOLDER", help="copy them there too")
    return parser
