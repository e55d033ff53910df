"""Lets Ctrl-C end a wait inside the library.

Python runs signal handlers on the main thread only, and never during a foreign call. So the main
thread hands such calls to another thread and waits for them in Python. A handler that returns
leaves the call undisturbed; one that raises interrupts it.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable

# A signal that lands on another thread does not wake the main one.
_POLL_S = 0.1


class _Call:
    def __init__(self, function: Callable[[], object]) -> None:
        self.function: Callable[[], object] | None = function
        self.running = threading.Lock()
        self.running.acquire()

    def run(self) -> None:
        try:
            if self.function:
                self.function()
        finally:
            self.function = None
            self.running.release()

    def wait(self) -> None:
        while self.function:
            self.running.acquire(timeout=_POLL_S)


def _serve(calls: "queue.SimpleQueue[_Call]") -> None:
    while True:
        calls.get().run()


@functools.cache
def start() -> "queue.SimpleQueue[_Call]":
    """Starts the thread, once. That is no longer possible when the interpreter is exiting."""
    calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
    threading.Thread(target=_serve, args=(calls,), name="thinwire", daemon=True).start()
    return calls


os.register_at_fork(after_in_child=start.cache_clear)


def run(function: Callable[[], object], interrupt: Callable[[], object]) -> None:
    """Calls `function`, which must not raise, and which `interrupt` makes return soon."""
    if threading.current_thread() is not threading.main_thread():
        function()
        return
    call, calls = _Call(function), start()
    try:
        calls.put(call)
        call.wait()
    except BaseException:
        if call.function:
            interrupt()
            # The call borrows memory, so it must end first. Calls run in order.
            fence = _Call(lambda: None)
            calls.put(fence)
            fence.wait()
        raise
