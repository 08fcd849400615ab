"""Messages between the processes of one machine, over Unix sockets.

Sending never waits for the receiver's program, because a thread there reads all that arrives.
"""

import collections
import contextlib
import functools
import json
import os
import socket
import struct
import threading
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from megatron_npu.emulator.runtime import start_thread

_SIZES = struct.Struct("QQ")  # of a message's header and of its payload


class Message(NamedTuple):
    header: Any
    payload: bytearray


class Post:
    """This process's end. Messages from one sender under one topic arrive in order."""

    def __init__(self) -> None:
        self.address = f"megatron-npu-{uuid.uuid4().hex}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(1024)
        self._sockets = [self._listener]
        self._outgoing: dict[str, tuple[socket.socket, threading.Lock]] = {}
        self._inbox: dict[tuple[str, str], collections.deque[Message]] = {}
        self._gone: set[str] = set()
        self._changed = threading.Condition()
        start_thread(self._accept)

    def send(self, address: str, topic: str, header: Any, payload: Any = b"") -> None:
        """Send a header, as JSON, and bytes. Raise ConnectionError if the receiver has exited."""
        connection, turn = self._connection_to(address)
        text = json.dumps([self.address, topic, header]).encode()
        with turn:
            connection.sendall(_SIZES.pack(len(text), len(payload)) + text)
            if len(payload):
                connection.sendall(payload)

    def receive(self, address: str, topic: str, check: Callable[[], None]) -> Message:
        """Wait for a message from an address, or from anyone for "", unless `check` raises."""
        with self._changed:
            while (address, topic) not in self._inbox:
                check()
                if address in self._gone:
                    raise ConnectionError
                self._changed.wait()
            messages = self._inbox[address, topic]
            if len(messages) == 1:
                del self._inbox[address, topic]
            return messages.popleft()

    def wake(self) -> None:
        """Have all who wait call their `check` again."""
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        for connection in self._sockets:
            connection.close()

    def _connection_to(self, address: str) -> tuple[socket.socket, threading.Lock]:
        with self._changed:
            if address not in self._outgoing:
                self._sockets.append(connection := socket.socket(socket.AF_UNIX))
                connection.connect(f"\0{address}")
                self._outgoing[address] = connection, threading.Lock()
            return self._outgoing[address]

    def _accept(self) -> None:
        while True:
            self._sockets.append(connection := self._listener.accept()[0])
            start_thread(self._read, connection)

    def _read(self, connection: socket.socket) -> None:
        sender = None
        with contextlib.suppress(ConnectionError):
            while True:
                header_size, payload_size = _SIZES.unpack(_exactly(_SIZES.size, connection))
                sender, topic, header = json.loads(_exactly(header_size, connection))
                message = Message(header, _exactly(payload_size, connection))
                key = ("" if topic.startswith(FROM_ANYONE) else sender), topic
                with self._changed:
                    self._inbox.setdefault(key, collections.deque()).append(message)
                    self._changed.notify_all()
        if sender:
            self._gone.add(sender)
            self.wake()


# A topic that starts so is received from the address "".
FROM_ANYONE = "*"


def _exactly(size: int, connection: socket.socket) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (received := connection.recv_into(rest)):
            raise ConnectionError
        rest = rest[received:]
    return data


@functools.cache
def post() -> Post:
    return Post()


def _leave_to_the_parent() -> None:
    """A fork must not keep the connections open, or no one would notice its parent's death."""
    if post.cache_info().currsize:
        post().close()
        post.cache_clear()


os.register_at_fork(after_in_child=_leave_to_the_parent)
