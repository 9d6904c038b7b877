"""Worker threads, each with one BLAS thread: nesting the two pools is several times slower."""

import importlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, islice
from typing import Any

lazy from threadpoolctl import ThreadpoolController

_thread_state = threading.local()


def get_worker_count() -> int:
    """Return the number of cores that this process may use, or 1 inside a worker thread."""
    return 1 if hasattr(_thread_state, "cancelled") else os.process_cpu_count() or 1


class _BlasThreadLimit:
    """A reference-counted limit on BLAS's thread count, which is global to the process."""

    def __init__(self) -> None:
        self.controller: Any = None
        self.limiter: Any = None
        self.reference_count = 0
        self.lock = threading.Lock()

    @contextmanager
    def apply_limit(self) -> Iterator[None]:
        with self.lock:
            if self.controller is None:
                # SciPy bundles a second BLAS, and the controller finds only loaded libraries.
                importlib.import_module("scipy.special")
                self.controller = ThreadpoolController().select(user_api="blas")
            if self.reference_count == 0:
                self.limiter = self.controller.limit(limits=1)
            self.reference_count += 1
        try:
            yield
        finally:
            with self.lock:
                self.reference_count -= 1
                if self.reference_count == 0:
                    self.limiter.restore_original_limits()

    def reset_lock(self) -> None:
        self.lock = threading.Lock()


_blas_limit = _BlasThreadLimit()
use_single_blas_thread = _blas_limit.apply_limit
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_blas_limit.reset_lock)


def limit_blas_threads(width: int) -> AbstractContextManager[None]:
    """Limit BLAS to one thread if `width` is between 60 and 600.

    BLAS starts no threads for narrower matrices, and wider ones benefit from them. In between they
    gain little, and then busy-wait for 0.1 s on the cores that the next pass needs.
    """
    return use_single_blas_thread() if 60 < width < 600 else nullcontext()


def _initialize_worker(cancelled: threading.Event) -> None:
    _thread_state.cancelled = cancelled


def raise_if_cancelled() -> None:
    """Raise `CancelledError` in a worker whose result is no longer awaited, as after Ctrl-C."""
    if hasattr(_thread_state, "cancelled") and _thread_state.cancelled.is_set():
        raise CancelledError


def map_on_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_workers: int = 1024
) -> Iterator[Result]:
    """Yield `function(item)` in the order of `items`, with about two items in flight per worker.

    A single item runs in the calling thread. The pool lasts for one call, so a fork inherits none.
    """
    remaining = iter(items)
    first = list(islice(remaining, 2))
    if len(first) < 2 or (worker_count := min(get_worker_count(), max_workers)) == 1:
        yield from map(function, chain(first, remaining))
        return
    pending: deque[Future[Result]] = deque()
    with use_single_blas_thread():
        cancelled = threading.Event()
        pool = ThreadPoolExecutor(
            worker_count, initializer=_initialize_worker, initargs=(cancelled,)
        )
        try:
            for item in chain(first, remaining):
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * worker_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)
