"""Lets Ctrl-C end a wait inside the library.

Python runs signal handlers on the main thread only, and never during a foreign call. So the main
thread hands such calls to another thread and waits for them in Python. A handler that returns
leaves the call undisturbed; one that raises interrupts it.
"""

import functools
import os
import queue
import signal
import threading
from collections.abc import Callable

# A signal that lands on another thread does not wake the main one.
_POLL_S = 0.1

# What interrupts each of the calls that other threads are making.
_elsewhere: dict[int, Callable[[], object]] = {}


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
        _elsewhere[threading.get_ident()] = interrupt
        try:
            function()
        finally:
            del _elsewhere[threading.get_ident()]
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


def _relay_ctrl_c(signals: int) -> None:
    while numbers := os.read(signals, 64):
        raises = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if raises and signal.SIGINT in numbers:
            for interrupt in list(_elsewhere.values()):
                interrupt()


@functools.cache
def watch_for_ctrl_c() -> None:
    """Makes Ctrl-C interrupt other threads' calls too.

    On a GPU, DDP's hooks run on autograd's thread while the main one is stuck in backward(). Only
    Python's wakeup descriptor then shows a signal. It is left to whoever already has it.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    if (taken := signal.set_wakeup_fd(writer)) != -1:
        signal.set_wakeup_fd(taken)
        os.close(writer)
        os.close(reader)
        return
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=_relay_ctrl_c, args=(reader,), name="thinwire", daemon=True).start()
