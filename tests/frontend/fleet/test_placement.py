from types import SimpleNamespace

from ekiden_frontend.fleet.failover import Attempt
from ekiden_frontend.fleet.placement import Placement
from tests.support.engines import request


def queue(*requests):
    placement = Placement(engine_wait_timeout_s=30)
    attempts = [Attempt(each, range(1), each.request_id) for each in requests]
    for attempt in attempts:
        placement.add(attempt)
    return placement, attempts


def routed(placement, room):
    return [action.attempt.stream_id for action in placement.plan([SimpleNamespace(health="ready", room=room)], 0)]


def test_attempts_go_by_priority_and_then_by_arrival_as_there_is_room():
    placement, attempts = queue(*(request(id, [1], priority=-(id in "ce")) for id in "abcde"))
    placement.discard(attempts[0])
    assert [routed(placement, room) for room in (0, 3, 9)] == [[], ["c", "e", "b"], ["d"]]
    assert placement.is_idle


def test_long_prompts_are_sent_a_few_at_a_time():
    placement, _ = queue(*(request(id, [1] * 60_000) for id in "abcde"))
    assert [routed(placement, 9) for _ in range(3)] == [["a", "b"], ["c", "d"], ["e"]]
