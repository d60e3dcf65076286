import pytest

from ekiden_frontend.fleet.health import Health


def replaced(is_ours):
    """The health of a place whose first engine was lost at 0 s, and replaced at 1 s."""
    health = Health()
    health.is_ours = is_ours
    health.on_lost(0, was_on_trial=False)
    assert (health.state, health.delay_s, health.is_being_replaced) == ("dead", 0, is_ours)
    health.on_connected(1)
    return health


@pytest.mark.parametrize(("is_ours", "delays_s"), [(True, [0.5, 1, 2, 4, 8, 8]), (False, [0.5, 1, 1, 1, 1, 1])])
def test_the_delay_doubles_while_starts_fail(is_ours, delays_s):
    health = replaced(is_ours)
    health.on_lost(2, was_on_trial=False)
    for count, delay_s in enumerate(delays_s, start=1):
        health.on_start()
        assert health.state == "starting"
        health.on_failed_start()
        assert (health.state, health.delay_s, health.is_hopeless) == ("dead", delay_s, count >= 5)
        assert not health.is_being_replaced


@pytest.mark.parametrize(("lost_s", "was_on_trial", "delay_s"), [(2, False, 0.25), (12, False, 0), (2, True, 0)])
def test_only_an_early_death_that_no_trial_explains_delays_the_replacement(lost_s, was_on_trial, delay_s):
    health = replaced(is_ours=True)
    health.on_lost(lost_s, was_on_trial)
    assert health.delay_s == delay_s


def test_a_drain_ends_with_its_engine_and_cannot_revive_a_dead_one():
    health = Health()
    health.on_drain()
    health.on_lost(0, was_on_trial=False)
    health.on_resume()
    assert health.state == "dead"
    health.on_connected(1)
    assert health.state == "ready"
