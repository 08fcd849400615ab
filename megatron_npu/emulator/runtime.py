"""The Python side of the library that stands in for CANN: its functions, streams and errors."""

import ctypes
import functools
import os
import queue
import threading
import traceback
import typing
from collections.abc import Callable
from typing import Annotated, Any

# The types of the parameters of a function that C calls.
Address = Annotated[int, ctypes.c_size_t]
Count = Annotated[int, ctypes.c_uint64]
Number = Annotated[int, ctypes.c_uint32]

HCCL_ERROR, TASK_ABORT, MEMORY_ERROR = 4, 107022, 507053
THREAD_NAME = "emulator"

_callbacks: list[Any] = []  # which C holds no reference to
_queues: dict[int, "queue.SimpleQueue[Callable[[], None]]"] = {}
os.register_at_fork(after_in_child=_queues.clear)


class DeviceError(Exception):
    """A call fails with one of CANN's codes, which torch_npu turns into its own exception."""

    def __init__(self, message: str, code: int = HCCL_ERROR) -> None:
        super().__init__(message)
        self.code = code


@functools.cache
def _library() -> ctypes.CDLL:
    """Load it on first use, because it is on the path only under the emulator."""
    library = ctypes.CDLL("libascendcl.so")
    library.emulator_take_queried_event.restype = ctypes.c_size_t
    return library


def implements(name: str) -> Callable[[Callable[..., None]], None]:
    """Make a function the body of one that `acl_forwarded.c` declares."""

    def register(function: Callable[..., None]) -> None:
        def call(*args: int) -> int:
            code, message = _outcome(functools.partial(function, *args))
            if code:
                _library().emulator_set_message(message)
            return code

        hints = typing.get_type_hints(function, include_extras=True)
        types = [hint.__metadata__[0] for key, hint in hints.items() if key != "return"]
        _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *types)(call))
        pointer = ctypes.c_void_p.in_dll(_library(), f"{name}_in_python")
        pointer.value = ctypes.cast(_callbacks[-1], ctypes.c_void_p).value

    return register


def _outcome(call: Callable[[], None]) -> tuple[int, bytes]:
    """Run a call, and return its code and its message, since no exception can cross C."""
    try:
        call()
    except DeviceError as error:
        return error.code, str(error).encode()
    except BaseException:
        return HCCL_ERROR, traceback.format_exc().encode()
    return 0, b""


def memory_at(address: int, size: int) -> memoryview:
    """Return the bytes at an address of the device, which is one of the host's."""
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_ubyte.from_buffer(memory))


def start_thread(function: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=function, args=args, name=THREAD_NAME, daemon=True).start()


def enqueue(stream: int, call: Callable[[], None]) -> None:
    """Run a call after the stream's earlier ones. Its error reaches whoever waits for it."""
    if stream not in _queues:
        _queues[stream] = queue.SimpleQueue()
        start_thread(_serve, ctypes.c_size_t(stream), _queues[stream])
    _library().emulator_queue_call(ctypes.c_size_t(stream))
    _queues[stream].put(call)


def _serve(stream: ctypes.c_size_t, calls: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        _library().emulator_finish_call(stream, *_outcome(calls.get()))


def is_idle(stream: int) -> bool:
    """Whether all calls that were queued on a stream have finished."""
    is_busy = ctypes.c_int()
    _library().aclrtStreamQuery(ctypes.c_size_t(stream), ctypes.byref(is_busy))
    return not is_busy.value


def forget_errors() -> None:
    """Wait for all queued calls, and drop their errors."""
    _library().emulator_forget_errors()


def is_host_waiting() -> bool:
    """Whether some thread waits for a queued call."""
    return ctypes.c_long.in_dll(_library(), "emulator_waiting_threads").value > 0


def take_queried_event() -> int:
    """Return the event that this thread has queried since it last asked, or 0."""
    return _library().emulator_take_queried_event()
