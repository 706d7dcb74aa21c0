"""Calls that outlast a slow or broken connection, and are still carried out only once.

FLARE loses a call whose connection breaks, and shows nothing of a large one until it has all
arrived. So a request and its answer travel in pieces, and a packet without a reply is sent again.
A call may take any time, as long as the other end keeps replying.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import count
from threading import Lock

import msgspec

from fedad.deploy.messages import Channel, PeerError

_SMALLEST_PIECE, _LARGEST_PIECE = 2**19, 2**24  # bytes
_TRIES = 5  # within the timeout
_LONGEST_POLL = 5.0  # seconds that a reply waits for an answer that is being computed
_QUICK = 1.0  # seconds; after a piece that took less, the next is twice as large
_PAUSE = 1.0  # seconds between tries that fail at once


class NoReply(Exception):
    """A packet or its reply was lost."""


class Packet(msgspec.Struct, frozen=True):
    """A piece of a request, which is empty once all are sent.

    Attributes:
        call: The call's number.
        oldest: The caller is done with all calls before this one.
        length: The bytes in the whole request, of which `piece` begins at `start`.
        wanted: The start and the end of the answer's next piece.
        poll: For how many seconds the reply may wait for the answer.
    """

    call: int
    oldest: int
    length: int
    start: int
    piece: bytes
    wanted: tuple[int, int]
    poll: float


class Reply(msgspec.Struct, frozen=True):
    """A piece of the answer and its whole `length`, which is None until there is an answer."""

    length: int | None = None
    piece: bytes = b""


class Caller:
    """A `Channel` to one `Receiver`, for any number of threads.

    Args:
        send: Takes a packet and the seconds to wait. Returns the reply, or raises `NoReply`.
        timeout: For how many seconds the other end may be silent.
    """

    def __init__(self, send: Callable[[bytes, float], bytes], timeout: float) -> None:
        self._send, self._timeout = send, timeout
        self._numbers, self._lock = count(), Lock()
        self._piece_size = _SMALLEST_PIECE
        self._open: set[int] = set()
        self.silent = False  # whether the last packet got no reply

    @property
    def idle(self) -> bool:
        return not self._open

    def __call__(self, frame: bytes) -> bytes:
        with self._lock:
            number = next(self._numbers)
            self._open.add(number)
        try:
            return self._call(number, frame)
        finally:
            with self._lock:
                self._open.remove(number)

    def _call(self, number: int, frame: bytes) -> bytes:
        sent, answer, heard = 0, bytearray(), time.monotonic()
        patience = self._timeout / _TRIES
        poll = min(patience / 2, _LONGEST_POLL)
        while True:
            with self._lock:
                oldest, size = min(self._open), self._piece_size
            piece, wanted = frame[sent : sent + size], (len(answer), len(answer) + size)
            packet = Packet(number, oldest, len(frame), sent, piece, wanted, poll)
            started = time.monotonic()
            left = heard + self._timeout - started  # the last try is a short one, after that
            seconds = min(patience, max(left, 2 * poll))
            try:
                reply = _decode(self._send(msgspec.msgpack.encode(packet), seconds))
            except NoReply as error:
                self.silent, self._piece_size = True, _SMALLEST_PIECE
                if left <= 0:
                    silence = f"it was silent for {self._timeout:g} seconds (--timeout)"
                    raise PeerError(f"{silence}. The last try gave: {error}") from None
                time.sleep(min(_PAUSE, poll))
                continue
            self.silent, heard = False, time.monotonic()
            if size in (len(piece), len(reply.piece)):
                resized = size * 2 if heard - started < _QUICK else size // 2
                self._piece_size = min(max(resized, _SMALLEST_PIECE), _LARGEST_PIECE)
            sent += len(piece)
            answer += reply.piece
            if reply.length is not None and len(answer) >= reply.length:
                return bytes(answer)


def _decode(reply: bytes) -> Reply:
    try:
        return msgspec.msgpack.decode(reply, type=Reply)
    except (msgspec.DecodeError, TypeError) as error:
        raise PeerError(f"its message cannot be read ({error})") from None


@dataclass
class _Received:
    request: bytearray = field(default_factory=bytearray)
    answer: Future[bytes] | None = None


class Receiver:
    """Gives each request of one `Caller` to `handle` once, however often its packets arrive."""

    def __init__(self, handle: Channel) -> None:
        self._handle, self._lock = handle, Lock()
        self._calls: dict[int, _Received] = {}
        self._oldest = 0
        self._workers = ThreadPoolExecutor()

    def reply(self, message: bytes) -> bytes:
        packet = msgspec.msgpack.decode(message, type=Packet)
        answer, reply = self._take(packet), Reply()
        if answer and wait([answer], min(packet.poll, _LONGEST_POLL)).done:
            reply = Reply(len(answer.result()), answer.result()[slice(*packet.wanted)])
        return msgspec.msgpack.encode(reply)

    def _take(self, packet: Packet) -> Future[bytes] | None:
        """Store the piece. Returns the coming answer, once the request is whole."""
        with self._lock:
            self._oldest = max(self._oldest, packet.oldest)
            self._calls = {n: call for n, call in self._calls.items() if n >= self._oldest}
            if packet.call < self._oldest:  # a late copy
                return None
            call = self._calls.setdefault(packet.call, _Received())
            if call.answer is None:
                # A piece that is sent again may be shorter than the first one.
                call.request[packet.start : packet.start + len(packet.piece)] = packet.piece
                if len(call.request) == packet.length:
                    call.answer = self._workers.submit(self._handle, bytes(call.request))
                    call.request.clear()
            return call.answer
