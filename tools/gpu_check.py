#!/usr/bin/env python3
"""Check and measure the GPU path, offline, on random weights. It prints one table, and exits 1 if a check failed."""

import argparse
import os
import sys
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-only", action="store_true", help="compile every variant; needs no GPU")
    parser.add_argument(
        "--sm", type=int, nargs="+", choices=(80, 89, 90, 100), default=[80, 90, 100], help="its targets"
    )
    parser.add_argument("--tiles", action="store_true", help="time each matmul with each tile, for tuning")
    arguments = parser.parse_args()
    # So that a bare checkout works, on a machine where nothing can be installed.
    sys.path[:0] = [str(Path(__file__).resolve().parents[1] / name) for name in ("engine_core", "transport")]
    os.environ.pop("TRITON_INTERPRET", None)

    try:
        from ekiden_engine.devices import count_gpus
        from gpu_checks import compiling, speed, suite
        from gpu_checks.models import SHAPES
        from gpu_checks.report import Report
    except ModuleNotFoundError as error:
        parser.error(f"{error}; docs/gpu.md lists what this needs")

    report, plan = Report(), suite.Plan()
    if arguments.compile_only:
        for sm in arguments.sm:
            for name, case in compiling.cases(sm).items():
                report.check(f"sm_{sm}, {name}", compiling.check_compiles, sm, *case)
    elif count_gpus() == 0:
        parser.error("no NVIDIA GPU is visible, and only --compile-only works without one")
    elif arguments.tiles:
        print(*speed.sweep_tiles(plan.open_gpu(0), SHAPES["8B"], plan.sizes), sep="\n")
        return 0
    else:
        suite.run_all(report, plan)
    print(report.table())
    return int(report.has_failed)


if __name__ == "__main__":
    sys.exit(main())
