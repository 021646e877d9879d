"""The loop stays awake only for a client that has been prompt, and only briefly."""

from types import SimpleNamespace

import pytest

from rnnserve.http.connections import polling
from rnnserve.http.connections.polling import PROMPT_RUN, PROMPT_SECONDS, Poller

TURN = PROMPT_SECONDS / 20


@pytest.fixture
def turns_awake(monkeypatch):
    """`turns_awake(gap)` replies, and counts the loop's turns until a request comes `gap` later."""
    ready = []
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(polling, "perf_counter", lambda: clock.now)
    poller = Poller(SimpleNamespace(call_soon=ready.append))

    def reply_and_wait(gap):
        for _ in range(3):  # a reply in pieces
            poller.on_write()
        arrival = clock.now + gap
        turns = 0
        while ready and clock.now < arrival:
            clock.now += TURN
            turns += 1
            ready.pop()()
        clock.now = max(clock.now, arrival)
        poller.on_read()
        if ready:
            ready.pop()()
        assert not ready
        return turns

    return reply_and_wait


def test_a_client_at_the_pace_of_audio_is_never_polled_for(turns_awake):
    assert not any(turns_awake(0.01) for _ in range(100))


def test_a_pause_costs_one_short_wait_and_ends_the_polling(turns_awake):
    for _ in range(2):
        assert not any(turns_awake(5 * TURN) for _ in range(PROMPT_RUN))
        assert all(turns_awake(5 * TURN) for _ in range(20))
        assert turns_awake(1.0) in (20, 21)
