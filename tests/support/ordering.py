"""Which tests are heavy, and how two workers share the files."""

import enum
from pathlib import Path

from xdist.scheduler import LoadFileScheduling

from tests.support import gpu, processes

_TESTS = Path(__file__).parents[1]
_PROCESS_STARTERS = processes.EKIDEN, processes.failure_of, processes.launch, processes.serve


class Kind(enum.IntEnum):
    """Of a test file. They run in this order."""

    STARTS_PROCESSES = enum.auto()
    LIGHT = enum.auto()
    RUNS_GPU_KERNELS = enum.auto()


def kind_of(module):
    """A file's folder and imports tell, so that a new one needs no entry anywhere."""
    path, imported = Path(module.__file__), set(map(id, vars(module).values()))
    if path.is_relative_to(_TESTS / "end_to_end") or any(id(each) in imported for each in _PROCESS_STARTERS):
        return Kind.STARTS_PROCESSES
    if path.is_relative_to(_TESTS / "tools/gpu_checks") or id(gpu.open_gpu) in imported:
        return Kind.RUNS_GPU_KERNELS
    return Kind.LIGHT


def is_heavy(item, kind):
    """A test with `smollm` in its name computes with a real model. The golden answers are worth that time."""
    return kind is not Kind.LIGHT or ("smollm" in item.name and not item.path.is_relative_to(_TESTS / "engine/golden"))


class FromBothEnds(LoadFileScheduling):
    """The first worker takes files from the front of the list, and the others from its back.

    So only one starts the servers that tests share, and another compiles GPU kernels while it compiles the CPU's.
    They meet among the light files, so that neither waits long for the other to finish.
    """

    def _assign_work_unit(self, node):
        if node is not self.nodes[0]:
            self.workqueue.move_to_end(next(reversed(self.workqueue)), last=False)
        super()._assign_work_unit(node)
