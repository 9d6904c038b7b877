"""The check that a command's output files are distinct from its input files."""

import glob
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from hatmatrix.errors import HatmatrixError


def check_output_paths(outputs: Mapping[str, str | None], inputs: Iterable[str | None]) -> None:
    """Raise if an output, keyed by its option, is an input file or another option's output.

    Files are compared by device and inode, which covers symbolic and hard links.
    """
    paths = {option: path for option, path in outputs.items() if path and path != "-"}
    input_files = dict(_stat_inputs(filter(None, inputs))) if paths else {}
    options_by_target: dict[Path, str] = {}
    for option, path in paths.items():
        target = Path(os.path.realpath(os.path.expanduser(path)))
        if target.exists() and not target.is_file():  # a device or a pipe
            continue
        for name, status in input_files.items() if target.exists() else ():
            if os.path.samestat(status, target.stat()):
                raise HatmatrixError(
                    f"--{option} {path!r} would overwrite the input file {name!r}. "
                    "Choose another output path."
                )
        if (other := options_by_target.setdefault(target, option)) != option:
            raise HatmatrixError(f"--{other} and --{option} both name the file {path!r}.")


def _stat_inputs(inputs: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the files that the arguments name: directly, by pattern, by directory or as stdin."""
    for argument in inputs:
        if argument == "-":
            with suppress(OSError, ValueError):
                if stat.S_ISREG((status := os.fstat(sys.stdin.fileno())).st_mode):
                    yield "<stdin>", status
            continue
        literal = os.path.expanduser(argument)
        matches = [literal] if os.path.exists(literal) else glob.glob(literal, recursive=True)
        for match in map(Path, matches):
            for path in match.rglob("*") if match.is_dir() else [match]:
                if path.is_file():
                    yield str(path), path.stat()
