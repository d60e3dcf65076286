"""Tiers over real folders whose jobs run when a test says, a pool whose copies take time, and damage to files."""

import contextlib
from collections import deque
from concurrent.futures import Future

from ekiden_engine.tiers.files import is_own_name
from ekiden_engine.tiers.store import Store
from ekiden_engine.tiers.tier import Tier, run_job
from tests.support.processes import wait_until


class InlineWorker:
    """Runs each job at once, or while `is_held`, when `run` is called."""

    def __init__(self):
        self.is_held = False
        self.jobs = deque()

    def submit(self, job):
        future = Future()
        self.jobs.append((future, job))
        if not self.is_held:
            self.run(len(self.jobs))
        return future

    def run(self, count):
        for _ in range(min(count, len(self.jobs))):
            run_job(*self.jobs.popleft())


def inline_tier(folder, name="disk", max_bytes=1 << 30):
    return Tier(name, Store(folder / name, max_bytes), InlineWorker)


def workers_of(*tiers):
    return [worker for tier in tiers for worker in (tier.finder, tier.reader, tier.writer)]


class _LateCopy:
    def __init__(self, copy, is_due):
        self._copy, self._is_due = copy, is_due

    def query(self):
        if self._copy and self._is_due():
            self.synchronize()
        return self._copy is None

    def synchronize(self):
        if self._copy:
            self._copy()
        self._copy = None


class LatePool:
    """A pool that copies only when it says that it has, which is as late as a GPU might."""

    def __init__(self, pool, is_due):
        self.num_blocks, self.block_bytes, self.blocks = pool.num_blocks, pool.block_bytes, pool.blocks
        self.make_resident = pool.make_resident
        self._pool, self._is_due = pool, is_due

    def read(self, block_ids):
        data = memoryview(bytearray(len(block_ids) * self.block_bytes))

        def copy():
            data[:] = self._pool.read(block_ids)[0]

        return data, _LateCopy(copy, self._is_due)

    def write(self, block_ids, data):
        return _LateCopy(lambda: self._pool.write(block_ids, data), self._is_due)


def finish_writing(engine):
    def is_done():
        for _ in range(8):
            engine.tiers.advance()
        return not engine.tiers.is_busy

    wait_until(is_done)


def kv_files(folder, kind="*"):
    """In order of their stamps, the highest first."""
    found = []
    for path in folder.rglob(f"*.{kind}"):
        with contextlib.suppress(FileNotFoundError):
            if is_own_name(path.name):
                found.append((-path.lstat().st_mtime_ns, path))
    return [path for _, path in sorted(found)]


def damage(path, rng):
    """Flip a bit, cut the file short or lengthen it."""
    data = bytearray(path.read_bytes())
    at = rng.randrange(len(data) or 1)
    match rng.randrange(3) if data else 2:
        case 0:
            data[at] ^= 1 << rng.randrange(8)
        case 1:
            del data[at:]
        case 2:
            data.append(0)
    with path.open("r+b") as file:  # It must not bring back a file that has just been evicted.
        file.write(data)
        file.truncate()
