"""Atomic file replacement: the target is either completely written or left unchanged."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.temporary_files import register_temporary_file, remove_temporary_file


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` if the block ends without an exception."""
    if not isinstance(path, str | os.PathLike):
        raise HatmatrixError(f"path must be the path of a file to write, not {path!r}.")
    target = Path(os.path.expanduser(path))
    try:
        if target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            with target.open("wb") as stream:
                yield stream
        else:
            with _open_replacement(target.resolve()) as stream:
                yield stream
    except OSError as error:
        cause = error.strerror or error
        raise HatmatrixError(f"Cannot write {os.fspath(path)}: {cause}.") from error


@contextmanager
def _open_replacement(target: Path) -> Iterator[BinaryIO]:
    temporary_path = target.with_name(f".{target.name[:60]}.{os.urandom(4).hex()}.part")
    register_temporary_file(temporary_path)
    try:
        with temporary_path.open("xb") as stream:
            if target.exists():
                target.open("ab").close()  # a rename would bypass a read-only mode
                shutil.copymode(target, temporary_path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(target)
    finally:
        remove_temporary_file(temporary_path)
