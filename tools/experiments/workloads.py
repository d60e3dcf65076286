"""The workloads of `ekiden bench`, also for a peer's environment in which Ekiden is not installed."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from ekiden._bench.workloads import WARM_UP, WORKLOADS, Workload, random_tokens

__all__ = ["WARM_UP", "WORKLOADS", "Workload", "random_tokens"]
