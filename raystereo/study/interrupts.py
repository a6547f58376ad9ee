"""Ways to end a run as Ctrl-C does, so that they share its cleanup: a signal, or a failed background check."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raystereo.errors import RaystereoError

# Not SIGINT, which a background process ignores. Windows has no SIGUSR2.
_WATCHDOG_SIGNAL = getattr(signal, "SIGUSR2", signal.SIGTERM)


@contextmanager
def interrupt_on_signal(signal_number: int) -> Iterator[bool]:
    """Raise KeyboardInterrupt on `signal_number`. Only the main thread can: in another, this yields False."""
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    previous_handler = signal.signal(signal_number, signal.default_int_handler)
    try:
        yield True
    finally:
        signal.signal(signal_number, previous_handler or signal.SIG_DFL)


@contextmanager
def run_watchdog(check: Callable[[], None], interval_s: float) -> Iterator[None]:
    """Call `check` every `interval_s` in a thread. If it raises a RaystereoError, interrupt the block and raise that.

    An OSError is ignored: a persistent storage error also fails the jobs, which report it.
    """
    stop_event, errors = threading.Event(), list[RaystereoError]()

    def run_checks(can_interrupt: bool) -> None:
        while not errors and not stop_event.wait(interval_s):
            try:
                check()
            except OSError:
                continue
            except RaystereoError as error:
                errors.append(error)
                if can_interrupt and not stop_event.is_set():
                    _thread.interrupt_main(_WATCHDOG_SIGNAL)

    try:
        with interrupt_on_signal(_WATCHDOG_SIGNAL) as can_interrupt:
            thread = threading.Thread(target=run_checks, args=(can_interrupt,), daemon=True)
            thread.start()
            try:
                yield
            finally:
                stop_event.set()
                thread.join()
    except KeyboardInterrupt:
        if errors:
            raise errors[0] from None
        raise
