"""The registry of benchmark jobs."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import jobs


class Job(NamedTuple):
    """`build()` returns a `FixedCase`; without a `size`, `build(table)` returns a `SweepCase`."""

    name: str
    size: str | None
    build: Callable


_JOBS = []


def register_job(name, size=None):
    def register(build):
        _JOBS.append(Job(name, size, build))
        return build

    return register


def load_jobs():
    for module in pkgutil.walk_packages(jobs.__path__, "benchmarks.jobs."):
        importlib.import_module(module.name)
    return _JOBS
