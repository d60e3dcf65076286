#!/usr/bin/env python3
"""Check and measure the GPU path, offline, on random weights. It prints a table, and exits 1 if a check failed."""

import argparse
import importlib
import os
import sys
from pathlib import Path

# Each is a module of `gpu_checks`, with a function `run`.
GROUPS = {
    "checks": "each kernel, whole engines and the KV links",
    "serve": "a prefill and a decode engine behind HTTP, with an abort and kills",
    "timings": "decode, prefill and handoff rates",
    "tiles": "each matmul with each tile, for tuning",
    "compile": "every variant's machine code; needs no GPU",
}
_SOURCES = [
    str(Path(__file__).resolve().parents[1] / name) for name in ("tools", "frontend", "engine_core", "transport")
]


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    groups = "; ".join(f"{name}: {text}" for name, text in GROUPS.items())
    parser.add_argument(
        "--only",
        metavar="GROUP",
        choices=GROUPS,
        nargs="+",
        action="extend",
        help=f"{groups}. By default, the first three",
    )
    parser.add_argument("--compile-only", dest="only", action="append_const", const="compile", help="as --only compile")
    parser.add_argument("--tiles", dest="only", action="append_const", const="tiles", help="as --only tiles")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs serve on the CPU kernels")
    parser.add_argument("--out", metavar="DIR", type=Path, help="write each group's rows there as they come, and logs")
    targets = [80, 86, 89, 90, 100, 120]
    parser.add_argument(
        "--sm", type=int, nargs="+", choices=targets, default=targets, help="the targets to compile for"
    )
    return parser


def main() -> int:
    parser = _make_parser()
    arguments = parser.parse_args()
    is_on_gpu = arguments.device == "cuda"
    groups = list(dict.fromkeys(arguments.only or (["checks", "serve", "timings"] if is_on_gpu else ["serve"])))
    if not is_on_gpu and (others := [each for each in groups if each not in ("serve", "compile")]):
        parser.error(f"--only {others[0]} needs a GPU, so it cannot go with --device cpu")

    # So that a bare checkout works, here and in the servers that this starts.
    sys.path[:0] = _SOURCES
    os.environ["PYTHONPATH"] = os.pathsep.join([*_SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])])
    os.environ.pop("TRITON_INTERPRET", None)
    try:
        from ekiden_transport.errors import StartupError
        from gpu_checks.plan import make_plan
        from gpu_checks.report import Report

        try:
            plan = make_plan(arguments.device if groups != ["compile"] else "cpu", tuple(arguments.sm))
            report = Report(arguments.out)
        except (StartupError, OSError) as error:
            parser.error(str(error))
        modules = {name: importlib.import_module(f"gpu_checks.{name}") for name in groups}
    except ModuleNotFoundError as error:
        parser.error(f"{error}; install Ekiden with its cuda extra, or on an offline host, use `make gpu-kit`")

    for name, module in modules.items():
        with report.group(name, has_deadline=name != "compile"):
            module.run(report, plan)
    print(report.table())
    return int(report.has_failed)


if __name__ == "__main__":
    sys.exit(main())
