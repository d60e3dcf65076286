"""With this folder in PYTHONPATH, real Ekiden processes run the Triton backend on the stand-ins.

$CRASHING_GPU is the number of one on which a tile spoils the context, and $UNCAPTURING_GPU of one with no graphs.
$FREE_MIB is what each GPU has free. $CHECKS names the only checks that the self-test runs, since interpreting is slow.
"""

import os
import sys
from unittest import mock

from ekiden_engine import preflight

preflight._torch_cuda_version = lambda: (13, 0)

if {"ekiden._launch.engine_main", "ekiden_engine.group.follower"} & set(sys.orig_argv):
    os.environ["TRITON_INTERPRET"] = "1"
    from ekiden_engine.backends.cuda import gpu
    from ekiden_engine.backends.cuda.launcher import Launcher
    from ekiden_engine.backends.cuda.self_test import ops
    from ekiden_engine.group import collectives
    from tests.support import faults
    from tests.support.fake_cuda import FakeGpu, queued

    def open_gpu(index):
        free_mib = int(os.environ.get("FREE_MIB", "8192,8192").split(",")[index])
        fake = FakeGpu(index, free_bytes=free_mib << 20)
        if os.environ.get("CRASHING_GPU") == str(index):
            faults.crashing_tile(fake, columns=128).__enter__()
        if os.environ.get("UNCAPTURING_GPU") == str(index):
            fake.cuda.graph = mock.Mock(side_effect=RuntimeError("operation not permitted when stream is capturing"))
        return fake

    gpu.Gpu = open_gpu
    ops.SelfTestingOps.num_runs = 1
    if wanted := os.environ.get("CHECKS"):
        ops.CHECKS |= {name: lambda *_, **__: None for name in ops.CHECKS if name not in wanted.split(",")}
        Launcher.forbid_new_kernels = lambda self: None
    join = collectives.distributed.init_process_group
    collectives.distributed.init_process_group = lambda backend, **options: join("gloo", **options)
    for name in ("broadcast", "all_to_all_single", collectives._GATHER):
        setattr(collectives.distributed, name, queued(getattr(collectives.distributed, name)))
