"""Temporary files that are removed on SIGTERM, which by default runs no `finally` or finalizer."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from types import FrameType

# The process that created each file. A forked child inherits the entries but must keep the files.
_owner_pids: dict[Path, int] = {}


def register_temporary_file(path: Path) -> None:
    """Remove `path` if SIGTERM arrives before `remove_temporary_file(path)` is called.

    A handler that the application has installed is left in place.
    """
    _owner_pids[path] = os.getpid()
    _replace_handler(signal.SIG_DFL, _handle_sigterm)


def remove_temporary_file(path: Path) -> None:
    """Remove a file or directory that this process registered, if it still exists."""
    if _owner_pids.get(path) == os.getpid():
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    _owner_pids.pop(path, None)
    if not _owner_pids:  # a Python handler would delay SIGTERM until a compiled kernel returns
        _replace_handler(_handle_sigterm, signal.SIG_DFL)


def _replace_handler(old: signal._HANDLER, new: signal._HANDLER) -> None:
    if signal.getsignal(signal.SIGTERM) is old:
        with suppress(ValueError):  # only the main thread can set a handler
            signal.signal(signal.SIGTERM, new)


def _handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
    for path in list(_owner_pids):
        remove_temporary_file(path)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
