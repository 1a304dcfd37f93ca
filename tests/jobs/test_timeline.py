"""The tracing of streams, on a model of them that keeps time. test_rehearsal.py uses a GPU's."""

import contextlib

import torch

from shardbench.jobs.rehearsal.timeline import Timeline

current = []


class Stream:
    seconds = 0

    def wait_stream(self, other):
        event = Event()
        event.record(other)
        event.wait(self)

    def synchronize(self):
        pass


class Event:
    def __init__(self, enable_timing=False):
        self.seconds = None

    def record(self, stream=None):
        self.seconds = (stream or current[-1]).seconds

    def wait(self, stream=None):
        stream = stream or current[-1]
        stream.seconds = max(stream.seconds, self.seconds)

    def synchronize(self):
        pass

    def elapsed_time(self, later):
        return 1e3 * (later.seconds - self.seconds)


@contextlib.contextmanager
def on(stream):
    current.append(stream)
    yield
    current.pop()


def test_a_collective_is_needed_when_the_compute_stream_or_the_host_follows_it(monkeypatch):
    model = {"Stream": Stream, "Event": Event, "stream": on, "current_stream": lambda: current[-1]}
    for name, value in model.items():
        monkeypatch.setattr(torch.cuda, name, value)
    compute, side, third = Stream(), Stream(), Stream()

    def issue(stream, overlaps=False):
        with on(stream):
            return timeline.issue("all_gather", 8, 2, 1, overlaps)

    with on(compute):
        timeline = Timeline(torch.device("cuda"))
        with timeline.tracing():
            compute.seconds = 1
            side.wait_stream(compute)
            issue(side)  # reaches the compute stream through a third
            third.wait_stream(side)
            issue(side)  # which began to wait before this one
            compute.seconds = 2
            compute.wait_stream(third)
            issue(compute)
            asynchronous = issue(compute, overlaps=True)
            compute.seconds = 3
            timeline.follow({asynchronous})
            compute.seconds = 4
            side.synchronize()
            issue(side)  # nothing waits for it
            compute.seconds = 5
    spans = [(row["issued_seconds"], row["needed_seconds"]) for row in timeline.rows()]
    assert spans == [(1, 2), (1, 4), (2, 2), (2, 3), (1, 5)]
