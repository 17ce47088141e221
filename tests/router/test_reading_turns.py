"""The turns in which a port reads large bodies."""

from unittest.mock import Mock

from nanoserve.router.api.ports.http_connection import HttpConnection, ReadingTurns


def test_a_pause_during_one_read_does_not_hold_up_later_ones():
    turns = ReadingTurns()
    connection = Mock(_read_started_at=100, **{"loop.time.return_value": 135})
    HttpConnection._wait_for_turn(connection, turns)
    assert 135 < turns.free_at < 136
