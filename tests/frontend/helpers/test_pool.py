"""A job can use up its helper's limits, and no more."""

import asyncio
import os

import psutil
import pytest

from ekiden_frontend.helpers.pool import NUM_HELPERS, CrashError, HelperPool, OutOfTimeError
from tests.support.manual import ROOT


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    pool = HelperPool("tests.support.helper_process")
    yield pool
    pool.close()


def test_a_helper_is_kept_until_it_fails_or_grows(pool):
    def ask(code=b""):
        return asyncio.run(pool.ask(code))[0]

    first = ask()
    assert (ask(b"bytes(200 << 20)"), ask(b"kept.append(b'a' * (80 << 20))")) == (b"out of memory", first)
    assert ask() != first
    with pytest.raises(OutOfTimeError):
        ask(b"while True: pass")
    with pytest.raises(CrashError):
        ask(b"os.abort()")
    psutil.Process(int(ask())).kill()
    last = int(ask())
    pool.close()
    assert not psutil.pid_exists(last)


def test_a_job_that_is_cancelled_in_the_queue_never_runs(pool, tmp_path):
    async def cancel_and_ask_again():
        jobs = [asyncio.create_task(pool.ask(f"os.mkdir('{tmp_path}/{index}')".encode())) for index in range(9)]
        await asyncio.sleep(0)
        for job in jobs:
            job.cancel()
        await pool.ask(b"")

    asyncio.run(cancel_and_ask_again())
    assert 0 < len(list(tmp_path.iterdir())) <= NUM_HELPERS
