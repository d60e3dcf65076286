from ekiden_frontend.fleet.timeline import MAX_EVENTS, Timeline


def test_a_long_timeline_keeps_its_beginning_and_its_end():
    timeline = Timeline(["a"])
    for position in range(1000):
        timeline.note("decode", 0, position)
    assert not timeline.has_ended
    timeline.note("end", 0, 1000)
    assert len(timeline.events) == MAX_EVENTS
    assert [timeline.events[index].num_output_tokens for index in (0, 1, -2, -1)] == [0, 1, 999, 1000]
    assert timeline.elapsed_s == timeline.events[-1].at_s
