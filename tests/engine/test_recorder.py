"""Durations come from a clock that cannot go back, and a trace from the one that people read."""

import itertools
import time

import pytest

from ekiden_engine.recorder import Recorder
from tests.support.engines import request, run
from tests.support.fake_model import fake_engine


def test_no_duration_is_negative_when_the_clock_is_set_back(monkeypatch):
    engine, _ = fake_engine()
    monkeypatch.setattr(time, "time", itertools.count(10**9, -3600).__next__)
    run(engine, request("r", [1, 2], max_tokens=5, ignore_eos=True))
    metrics = engine.metrics()
    num_steps, decode_s = metrics.decode_steps[1]
    assert num_steps == 4
    assert 0 < decode_s < 3600
    assert 0 < metrics.prefill_seconds < 3600
    assert 0 < metrics.histograms["request_inference_time_seconds"].total < 3600


def test_a_trace_is_in_seconds_since_the_epoch():
    recorder = Recorder(traces=True)
    recorder.trace("r", "kv_receive", 2)
    (span,) = recorder.read_trace()
    assert all(recorder.read_trace() == [span] for _ in range(100))
    assert span.end_s == pytest.approx(time.time(), abs=60)
    assert span.end_s - span.start_s == pytest.approx(2, abs=0.001)
