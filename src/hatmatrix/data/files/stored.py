"""A file that can be opened once for each pass, with an error if it changes."""

import gzip
import io
import os
import sys
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.temporary_files import register_temporary_file, remove_temporary_file


class StoredFile:
    """Standard input ("-") and pipes are readable only once, so they go to a temporary file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.origin = "standard input" if path == "-" else os.fspath(path)
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        with self.translate_errors():
            if path == "-":
                self._copy_stream(sys.stdin.buffer)
            elif self.path.is_fifo():
                with self.path.open("rb") as pipe:
                    self._copy_stream(pipe)
            self.version = self._get_version()
            with self.path.open("rb") as stream:
                self.signature = stream.read(32)
        self.is_compressed = self.signature.startswith(b"\x1f\x8b")
        self.size = self.version[0]

    def _copy_stream(self, stream: Any) -> None:
        with tempfile.NamedTemporaryFile(prefix="hatmatrix-", delete=False) as copy:
            self.path = Path(copy.name)
            register_temporary_file(self.path)
            weakref.finalize(self, remove_temporary_file, self.path)
            # Unlike `read`, `read1` returns to Python often enough for signal handlers to run.
            copy.writelines(iter(lambda: stream.read1(1 << 20), b""))

    def _get_version(self) -> tuple[int, int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ino

    def check_unchanged(self) -> None:
        with self.translate_errors():
            if self._get_version() != self.version:
                raise HatmatrixError(f"{self.origin} has changed since it was first read.")

    def read_bytes(self, size: int = -1) -> bytes:
        with self.open_stream() as stream:
            return stream.read(size)

    @contextmanager
    def open_stream(self, encoding: str | None = None) -> Iterator[Any]:
        """Open the decompressed content, as text if `encoding` is given."""
        self.check_unchanged()
        opener: Any = gzip.open if self.is_compressed else open
        with self.translate_errors(encoding), opener(self.path, "rb") as stream:
            yield io.TextIOWrapper(stream, encoding) if encoding else stream
        self.check_unchanged()

    @contextmanager
    def translate_errors(self, encoding: str | None = None) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise HatmatrixError(f"There is no file {self.origin}.") from None
        except UnicodeError as error:
            raise HatmatrixError(
                f"{self.origin} is not text in {encoding}. Give its encoding=, such as "
                "'gbk' or 'cp1252'."
            ) from error
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise HatmatrixError(f"Cannot read {self.origin}: {cause}.") from error
