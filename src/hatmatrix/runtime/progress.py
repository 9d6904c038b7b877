"""A progress bar on standard error, shown once an operation has run for `_DELAY_SECONDS`."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import Progress

_DELAY_SECONDS = 0.7

# Held by the outermost operation, so that nested and concurrent ones do not overwrite its bar.
_terminal_lock = threading.Lock()


@contextmanager
def track_progress(label: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Yield `advance(steps=1)`, to be called as work completes. The bar is cleared on exit.

    >>> with track_progress("Fitting", total=3) as advance:
    ...     for _ in range(3):
    ...         advance()
    """
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not (is_terminal and _terminal_lock.acquire(blocking=False)):
        yield lambda steps=1: None
        return
    start_time, completed = time.monotonic() + _DELAY_SECONDS, 0.0
    bar: Any = None
    update_lock = threading.Lock()

    def advance(steps: float = 1) -> None:
        nonlocal bar, completed
        with update_lock:
            completed += steps
            if bar is None and time.monotonic() >= start_time:
                bar = _start_bar(label, total)
            if bar is not None:
                bar.update(bar.task_ids[0], completed=completed)

    try:
        yield advance
    finally:
        _terminal_lock.release()
        if bar is not None:
            bar.stop()


def _start_bar(label: str, total: float | None) -> Any:
    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task(escape(label), total=total)
    bar.start()
    return bar
