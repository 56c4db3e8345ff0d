import time

from envwire.system.spin import Spin


def test_a_spin_stops_while_waits_are_long(monkeypatch):
    clock, asked, spin = [0.0], [], Spin(1.0)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def polls(until):
        def poll(timeout):
            asked.append(timeout)
            clock[0] = until if timeout else clock[0] + 0.25
            return clock[0] >= until

        asked.clear()
        clock[0] = 0.0
        assert spin.wait(poll, 9)
        return asked

    assert polls(0.5) == [9]
    assert polls(0.5) == [0, 0]
    assert polls(5) == [0, 0, 0, 0, 9]
    assert polls(5) == [9]
