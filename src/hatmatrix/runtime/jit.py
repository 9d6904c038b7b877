"""Kernels compiled by numba, which is imported on the first call of a kernel."""

import functools
import pickle
import sys
import threading
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

lazy import numba
lazy from numba.core import event

# What numba raises for a truncated or unwritable cache file. A kernel raises none of these.
_CACHE_ERRORS = (OSError, EOFError, pickle.UnpicklingError)

_compile_lock = threading.RLock()


class Kernel:
    """A lazily compiled function that releases the GIL.

    Kernels that call one another must share a file, because numba invalidates its cache by the
    modification time of one file only.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self.function, self.options = function, options
        self._dispatcher: Callable[..., Any] | None = None
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any) -> Any:
        try:
            return (self._dispatcher or self._load_dispatcher())(*args)
        except _CACHE_ERRORS:
            return self._call_with_empty_cache(args)

    def __reduce__(self) -> str:
        return self.function.__name__

    @functools.cached_property
    def uncached_dispatcher(self) -> Callable[..., Any]:
        """What other kernels call. Their cache files include its machine code."""
        return self._create_dispatcher(cache=False)

    def _load_dispatcher(self) -> Callable[..., Any]:
        with _compile_lock:
            if self._dispatcher is None:
                _register_compile_listener()
                try:
                    self._dispatcher = self._create_dispatcher(cache=True)
                except RuntimeError:  # no cache directory is writable
                    self._dispatcher = self.uncached_dispatcher
            return self._dispatcher

    def _call_with_empty_cache(self, args: tuple[Any, ...]) -> Any:
        """Compile again, and rewrite the cache files if they are writable."""
        with suppress(*_CACHE_ERRORS):
            self._dispatcher = dispatcher = self._create_dispatcher(cache=True)
            dispatcher.recompile()  # with no signatures yet, this only empties the cache index
            return dispatcher(*args)
        self._dispatcher = self.uncached_dispatcher
        return self._dispatcher(*args)

    def _create_dispatcher(self, cache: bool) -> Any:
        """Wrap a copy of the function in which each `Kernel` that it calls is a dispatcher."""
        original = self.function
        scope = dict(original.__globals__)
        for name in original.__code__.co_names:
            if isinstance(scope.get(name), Kernel):
                scope[name] = scope[name].uncached_dispatcher
        function = types.FunctionType(original.__code__, scope, None, original.__defaults__)
        options = {"nogil": True, "error_model": "numpy", "cache": cache, **self.options}
        return numba.njit(**options)(function)


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Decorate a module-level function as a `Kernel`. `options` are passed to `numba.njit`."""
    return lambda function: Kernel(function, options)


@functools.cache
def _register_compile_listener() -> None:
    """numba broadcasts "numba:compile" only after a cache miss."""

    class CompileListener(event.Listener):
        def on_start(self, notification: Any) -> None:
            if notification.data["dispatcher"].py_func.__module__.startswith("hatmatrix."):
                _print_compile_message()

        def on_end(self, notification: Any) -> None:
            pass

    event.register("numba:compile", CompileListener())


@functools.cache  # once per process
def _print_compile_message() -> None:
    if sys.__stderr__ is not None and sys.__stderr__.isatty():
        print("Compiling numerical kernels, which later runs will reuse...", file=sys.stderr)
