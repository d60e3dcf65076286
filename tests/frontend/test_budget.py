"""The budget of bytes, and the accounts of requests."""

import asyncio
import contextlib
import random

import pytest

from ekiden_frontend import budget
from ekiden_frontend.budget import Account, Budget, BudgetSpentError, RequestTooLargeError

MIB = 1 << 20


def fill(shared, num_bytes, is_urgent=False):
    """Open accounts of one size until one is refused, and count them."""
    for count in range(100_000):
        account = Account(shared)
        account.is_urgent = is_urgent
        try:
            account.charge(num_bytes, "its body")
        except BudgetSpentError:
            return count
    raise AssertionError("nothing was refused")


def test_larger_holders_leave_room_for_smaller_and_urgent_ones_and_all_are_bounded():
    shared = Budget()
    assert fill(shared, 32 * MIB) == 16
    assert fill(shared, MIB) == 256
    assert fill(shared, 64 << 10) == 2048
    assert fill(shared, 64 << 10, is_urgent=True) == 2048
    assert shared.num_bytes == 1024 * MIB


def test_a_request_that_could_never_fit_is_not_told_to_retry():
    account = Account(Budget())
    account.charge(200 * MIB, "its body")
    with pytest.raises(RequestTooLargeError, match=r"its images.*256 MiB"):
        account.charge(57 * MIB, "its images")
    assert account.num_bytes == 200 * MIB


def test_charges_reach_the_current_account_from_tasks_and_threads():
    async def handle():
        await asyncio.to_thread(budget.charge, 10, "a thread")
        await asyncio.create_task(asyncio.to_thread(budget.charge, 5, "a task"))
        with budget.charged(100, "a block"):
            assert account.num_bytes == 115
        budget.release(3)

    account = Account(Budget())
    with account.as_current():
        asyncio.run(handle())
    budget.charge(1 << 40, "no request")
    assert account.num_bytes == 12


def test_the_budget_is_the_sum_of_its_open_accounts():
    rng, shared = random.Random(0), Budget()
    accounts = [Account(shared) for _ in range(200)]
    for _ in range(3000):
        account, size = rng.choice(accounts), int(2 ** rng.uniform(0, 29))
        with contextlib.suppress(BudgetSpentError, RequestTooLargeError):
            account.charge(size, "it")
        rng.choice(accounts).release(size // 2)
        if rng.random() < 0.05:
            account.close()
        assert shared.num_bytes == sum(each.num_bytes for each in accounts)
    for account in accounts:
        account.close()
        account.charge(1, "a late thread")
    assert shared.num_bytes == 0
