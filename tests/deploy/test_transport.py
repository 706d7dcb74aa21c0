"""Calls over a wire that loses, repeats and delays packets, on a clock that the test moves."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from fedad.deploy import transport
from fedad.deploy.messages import PeerError
from fedad.deploy.transport import Caller, NoReply, Receiver


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(transport, "time", clock)
    return clock


def faulty(handle, seed=0):
    """A channel that loses packets and replies, and delivers old packets again."""
    receiver, luck, sent = Receiver(handle), random.Random(seed), []

    def send(packet, seconds):
        sent.append(packet)
        if luck.random() < 0.2:
            raise NoReply("the packet was lost")
        reply = receiver.reply(packet)
        receiver.reply(luck.choice(sent[-20:]))
        if luck.random() < 0.2:
            raise NoReply("the reply was lost")
        return reply

    return Caller(send, 300)


@pytest.mark.parametrize("seed", range(10))
def test_every_request_is_handled_once_and_whole(monkeypatch, seed):
    monkeypatch.setattr(transport, "_SMALLEST_PIECE", 8)
    handled, luck = [], random.Random(seed)
    call = faulty(lambda frame: handled.append(frame) or frame[::-1] * 2, seed)
    frames = [luck.randbytes(length) for length in (0, 8, 16, *luck.sample(range(300), 20))]
    assert [call(frame) for frame in frames] == [frame[::-1] * 2 for frame in frames]
    assert handled == frames
    assert call.idle


def test_a_call_may_be_made_while_another_is_open():
    started, released = threading.Event(), threading.Event()

    def handle(frame):
        if frame == b"slow":
            started.set()
            released.wait()
        return frame

    receiver = Receiver(handle)
    call = Caller(lambda packet, seconds: receiver.reply(packet), 0.1)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(call, b"slow")
        started.wait()
        assert [call(b"a"), call(b"b")] == [b"a", b"b"]
        released.set()
        assert slow.result() == b"slow"


def test_a_large_message_may_take_longer_than_the_timeout(clock):
    receiver = Receiver(lambda frame: frame)

    def send(packet, seconds):  # 20 kB a second
        reply = receiver.reply(packet)
        needed = (len(packet) + len(reply)) / 20_000
        clock.sleep(min(needed, seconds))
        if needed > seconds:
            raise NoReply("timed out")
        return reply

    frame = random.Random(0).randbytes(10_000_000)
    assert Caller(send, 300)(frame) == frame
    assert clock.now > 1000


@pytest.mark.parametrize(("partition", "outlasted"), [(60, True), (290, True), (400, False)])
def test_a_partition_is_outlasted_up_to_the_timeout(clock, partition, outlasted):
    receiver = Receiver(lambda frame: frame)

    def send(packet, seconds):
        if clock.now < partition:
            clock.sleep(seconds)
            raise NoReply("timed out")
        return receiver.reply(packet)

    call = Caller(send, 300)
    if outlasted:
        assert call(b"round") == b"round"
    else:
        with pytest.raises(PeerError, match="silent for 300 seconds"):
            call(b"round")
    assert call.silent != outlasted


def test_a_masked_run_with_a_cut_is_the_same_over_a_faulty_wire(
    consortium, hospitals, tmp_path, assert_same_run
):
    """A site would refuse to mask a request twice, and a repeated step would change the model."""
    wires = {}

    def through_wire(deliver, *ends_and_frame):
        *ends, frame = ends_and_frame
        return wires.setdefault((deliver, *ends), faulty(partial(deliver, *ends)))(frame)

    consortium._ask = partial(through_wire, consortium._ask)
    consortium._exchange = partial(through_wire, consortium._exchange)
    settings = ("split=stage2", "backbone.networks=[test_resnet]", "rounds=1")
    run = consortium.run(*settings)
    assert run.result["masked"]
    simulated = hospitals.simulate(tmp_path / "simulated", *settings, "u_shaped=true")
    assert_same_run(run, simulated, rtol=0, atol=1e-5)
