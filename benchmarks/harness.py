"""Timing hatmatrix beside its peers, and checking that they give the same answer."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

MIN_TOTAL_SECONDS = 1.0


class PeerUnavailableError(Exception):
    """A peer that is not installed."""


def format_duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def measure_median_time(run):
    """The median of warm runs that fill `MIN_TOTAL_SECONDS`, and the result."""
    started = time.perf_counter()
    result = run()
    times, first = [], time.perf_counter() - started
    while sum(times) < MIN_TOTAL_SECONDS or (len(times) < 3 and first < 3):
        started = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - started)
    return statistics.median(times), result


@dataclass
class PythonCall:
    """A call to time in this process. `answer` takes numbers from its result, and is not timed."""

    name: str
    run: Callable
    answer: Callable = np.asarray
    tolerance: float = 1e-8

    def measure(self):
        try:
            seconds, result = measure_median_time(self.run)
        except ImportError as error:
            raise PeerUnavailableError(error.name) from None
        return seconds, self.answer(result)


@dataclass
class RCall:
    """R code to time. `data` become R variables, and `answer` may use `result`."""

    name: str
    data: dict
    setup: str
    run: str
    answer: str = "result"
    tolerance: float = 1e-8

    def measure(self):
        return _measure_in_subprocess(
            shutil.which("Rscript"), "Rscript", self.data, self.build_script
        )

    def build_script(self, files):
        lines = []
        for name, (path, array) in files.items():
            lines.append(f"{name} <- readBin('{path.as_posix()}', 'double', {array.size})")
            if array.ndim == 2:
                lines.append(f"dim({name}) <- c{array.shape}")
        return "\n".join(lines) + _R_TIMING % (self.setup, self.run, MIN_TOTAL_SECONDS, self.answer)


_R_TIMING = """
suppressPackageStartupMessages({ %s })
.run <- function() { %s }
.timed <- function() {
  started <- as.numeric(Sys.time()); result <<- .run(); as.numeric(Sys.time()) - started
}
.times <- .timed()
if (.times < 3) {
  .times <- c()
  while (sum(.times) < %s || length(.times) < 3) .times <- c(.times, .timed())
}
cat("\\n[", paste(sprintf("%%.17g", c(median(.times), as.numeric({ %s }))), collapse = ","), "]\\n")
"""


@dataclass
class ExternalPythonCall(RCall):
    """Python code for a peer with an environment of its own, whose interpreter `variable` names."""

    variable: str = field(default="PEER_PYTHON", kw_only=True)

    def measure(self):
        return _measure_in_subprocess(
            os.getenv(self.variable), self.variable, self.data, self.build_script
        )

    def build_script(self, files):
        lines = ["import json, sys, numpy as np", f"sys.path.append({str(_BENCHMARK_DIRECTORY)!r})"]
        lines.append("from harness import measure_median_time")
        for name, (path, array) in files.items():
            lines.append(f"{name} = np.fromfile({str(path)!r}).reshape({array.shape}, order='F')")
        lines += [self.setup, f"seconds, result = measure_median_time(lambda: {self.run})"]
        return "\n".join([*lines, f"print(json.dumps([seconds, *np.ravel({self.answer})]))"])


_BENCHMARK_DIRECTORY = Path(__file__).parent


def _measure_in_subprocess(program, program_name, data, script):
    if not program:
        raise PeerUnavailableError(program_name)
    with tempfile.TemporaryDirectory() as directory:
        files = {name: (Path(directory, name), np.asarray(a, float)) for name, a in data.items()}
        for path, array in files.values():
            array.ravel(order="F").tofile(path)
        Path(directory, "peer").write_text(script(files))
        done = subprocess.run([program, Path(directory, "peer")], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    seconds, *answer = json.loads(done.stdout.splitlines()[-1])
    return seconds, answer


def compute_relative_difference(ours, theirs):
    """The largest difference, as a proportion of the largest value."""
    ours, theirs = np.ravel(np.asarray(ours, float)), np.ravel(np.asarray(theirs, float))
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def time_peers(peers, answer):
    """The seconds and a description of each peer, fastest first; and whether all agree with us."""
    timed, agreed = [], True
    for peer in peers:
        try:
            seconds, their_answer = peer.measure()
        except PeerUnavailableError as error:
            print(f"{peer.name} was left out: {error} was not found", file=sys.stderr)
            continue
        except RuntimeError as error:
            print(f"{peer.name} was left out, as it failed: {error}", file=sys.stderr)
            continue
        gap = compute_relative_difference(answer, their_answer)
        if not gap <= peer.tolerance:
            agreed = False
            print(f"{peer.name} DISAGREES by {gap:.0e}", file=sys.stderr)
        timed.append((seconds, f"{peer.name} {format_duration(seconds)} ({gap:.0e})"))
    return sorted(timed), agreed
