"""A group of ranks that exchange bytes, and that notice when their calls do not match."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist

from megatron_npu.emulator.hccl import order
from megatron_npu.emulator.hccl.post import FROM_ANYONE, Message, post
from megatron_npu.emulator.races import findings
from megatron_npu.emulator.runtime import TASK_ABORT, DeviceError, enqueue, forget_errors, is_idle
from megatron_npu.emulator.source import source_line

_VERBS = {True: "send", False: "receive"}


class Member(NamedTuple):
    address: str
    global_rank: int


class Call(NamedTuple):
    """One rank's call of HCCL."""

    what: str  # which must be the same on all ranks, such as "all_reduce (sum) of 64 float32"
    line: str
    turns: Sequence[int] = ()  # for each member, how many collectives this rank has had with it


class Transfer(NamedTuple):
    """One send or receive."""

    is_send: bool
    peer: int
    memory: memoryview
    call: Call  # whose `what` is the same for a send and its receive

    def described(self) -> Call:
        return self.call._replace(what=f"{_VERBS[self.is_send]} of {self.call.what}")


# By handle.
COMMUNICATORS: dict[int, "Communicator"] = {}
# What each thread waits for, in words.
WAITS: dict[threading.Thread, str] = {}
os.register_at_fork(after_in_child=COMMUNICATORS.clear)


class Communicator:
    """Making one waits for all of its ranks, as in HCCL. `root` is the first rank's address."""

    def __init__(
        self, name: str, root: str, rank: int, size: int, buffer_megabytes: int, label: str
    ) -> None:
        self.name, self.rank, self.size, self.label = name, rank, size, label
        self.buffer_megabytes, self.first_use = buffer_megabytes, source_line()
        self.is_suspended: bool = any(other.is_suspended for other in _alive())
        self._generation = 0
        self._is_destroyed = ctypes.c_bool()  # which C sets
        self.handle = ctypes.addressof(self._is_destroyed)
        COMMUNICATORS[self.handle] = self
        self.members = [Member("", _global_rank())]
        self.last_lines = [""] * size  # where each rank has entered the latest collective
        if size > 1:
            self._meet(root)

    @property
    def is_destroyed(self) -> bool:
        return self._is_destroyed.value

    @property
    def global_ranks(self) -> list[int]:
        return [member.global_rank for member in self.members]

    @property
    def held_megabytes(self) -> int:
        """HCCL holds a communicator's buffer twice. One of a single rank has nothing to send."""
        return 2 * self.buffer_megabytes if self.size > 1 else 0

    @staticmethod
    def own_address() -> str:
        """Return where the other ranks find this one."""
        return post().address

    def launch(
        self,
        stream: int,
        what: str,
        run: Callable[[Call], None],
        reads: Sequence[memoryview],
        writes: Sequence[memoryview],
    ) -> None:
        """Queue a collective on a stream."""
        call = self.begin(what)
        for observe in OBSERVERS:
            observe(self, stream, call, reads, writes)
        if self.size == 1 and is_idle(stream):
            run(call)
        else:
            enqueue(stream, functools.partial(run, call))

    def launch_transfers(self, stream: int, transfers: Sequence[Transfer]) -> None:
        """Queue a batch of sends and receives on a stream."""
        enqueue(stream, functools.partial(self.transfer, transfers))

    def begin(self, what: str) -> Call:
        """Note, on the host, that this rank enters a collective."""
        line = self.last_lines[self.rank] = source_line()
        entry = f"{what} on ranks {self.global_ranks} at {line}"
        return Call(what, line, [order.enter(member.address, entry) for member in self.members])

    def exchange(self, call: Call, parts: Sequence[Any], topic: str = "stream") -> list[Any]:
        """Send each rank its part, and return the parts that the ranks have sent to this one."""
        received = list(parts)
        peers = [peer for peer in range(self.size) if peer != self.rank]
        for peer in peers:
            self._send(peer, topic, call, parts[peer])
        for peer in peers:
            theirs, received[peer] = self._receive(peer, topic, call)
            self.last_lines[peer] = theirs.line
            if theirs.what != call.what:
                self.refuse(call, theirs, peer)
            address, rank = self.members[peer]
            order.compare(address, rank, call.turns[peer], theirs.turns[self.rank], theirs.line)
        return received

    def transfer(self, transfers: Sequence[Transfer]) -> None:
        """Run a batch of sends and receives. A send ends only once its receive has begun."""
        for is_send, peer, memory, call in transfers:
            self._send(peer, "sent" if is_send else "wanted", call, memory if is_send else b"")
        for transfer in transfers:
            is_send, peer, memory, call = transfer
            own = transfer.described()
            theirs, payload = self._receive(peer, "wanted" if is_send else "sent", own)
            if theirs.what != call.what:
                self.refuse(own, Transfer(not is_send, self.rank, memory, theirs).described(), peer)
            if not is_send:
                memory[:] = payload

    def refuse(self, own: Call, theirs: Call, peer: int) -> None:
        """Fail both ranks' calls, on which HCCL would hang or read past a buffer."""
        sides = sorted([(self.global_ranks[self.rank], own), (self.global_ranks[peer], theirs)])
        message = f"The calls of HCCL on ranks {self.global_ranks} do not match:" + "".join(
            f"\n  rank {rank}: {call.what} at {call.line}" for rank, call in sides
        )
        findings.report(message)
        raise DeviceError(message)

    def resume(self) -> None:
        """Work again after the device was stopped, and ignore the messages from before."""
        forget_errors()
        self.is_suspended, self._generation = False, self._generation + 1
        order.forget()

    def require_running(self) -> None:
        if self.is_suspended:
            raise DeviceError("The device was stopped.", TASK_ABORT)

    def _meet(self, root: str) -> None:
        own, greetings = Member(post().address, _global_rank()), f"{FROM_ANYONE}{self.name}"
        waiting = f"a communicator of {self.size} ranks, first used at {self.first_use}, connects"
        with _waiting_until(waiting):
            post().send(root, greetings, [self.rank, own])
            if self.rank == 0:
                arrivals = [self._take("", greetings).header for _ in range(self.size)]
                members = [member for _, member in sorted(arrivals)]
                for address, _ in members:
                    post().send(address, self.name, members)
            self.members = [Member(*member) for member in self._take(root, self.name).header]
        # Only a rank that has connected to this one is missed when it dies.
        self.exchange(Call("connection", self.first_use, [0] * self.size), [b""] * self.size)

    def _take(self, address: str, topic: str) -> Message:
        return post().receive(address, topic, self.require_running)

    def _topic(self, topic: str) -> str:
        return f"{self.name}/{self._generation}/{topic}"

    def _send(self, peer: int, topic: str, call: Call, payload: Any) -> None:
        self.require_running()
        with self._missing(peer, call):
            post().send(self.members[peer].address, self._topic(topic), call, payload)

    def _receive(self, peer: int, topic: str, call: Call) -> tuple[Call, bytearray]:
        address, rank = self.members[peer]
        waiting = f"rank {rank} joins its {call.what} on ranks {self.global_ranks} at {call.line}"
        with self._missing(peer, call), _waiting_until(waiting):
            header, payload = self._take(address, self._topic(topic))
        return Call(*header), payload

    @contextmanager
    def _missing(self, peer: int, call: Call) -> Iterator[None]:
        try:
            yield
        except ConnectionError:
            raise DeviceError(
                f"Rank {self.global_ranks[peer]} has exited, and the {call.what} on ranks "
                f"{self.global_ranks} at {call.line} still needs it."
            ) from None


@contextmanager
def _waiting_until(what: str) -> Iterator[None]:
    WAITS[thread := threading.current_thread()] = what
    try:
        yield
    finally:
        del WAITS[thread]


def _global_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def suspend_all() -> None:
    """Fail every call that waits, and every later one until its communicator is resumed."""
    for communicator in list(COMMUNICATORS.values()):
        communicator.is_suspended = True
    if COMMUNICATORS:
        post().wake()


def _alive() -> list[Communicator]:
    return [each for each in COMMUNICATORS.values() if not each.is_destroyed]


Observer = Callable[[Communicator, int, Call, Sequence[memoryview], Sequence[memoryview]], None]
# Each is told of every call: its communicator and stream, and the memory that it reads and writes.
OBSERVERS: list[Observer] = []
