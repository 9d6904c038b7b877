"""Whether polars can run in this process. After a fork it would wait for threads that are gone."""

import os
import sys

from hatmatrix.errors import HatmatrixError


def _is_forked_worker() -> bool:
    """Whether `multiprocessing` forked this process, which was before this module was imported."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(
        multiprocessing
        and multiprocessing.parent_process()
        and multiprocessing.get_start_method(allow_none=True) != "spawn"
    )


#: polars does not expose whether its thread pools have started, so its import counts as that.
polars_is_stalled = "polars" in sys.modules and _is_forked_worker()


def _record_fork() -> None:
    global polars_is_stalled
    polars_is_stalled = "polars" in sys.modules


def require_polars(origin: str) -> None:
    """Raise an error that names `origin` if a polars query could deadlock."""
    if polars_is_stalled:
        raise HatmatrixError(
            f"{origin} is read by polars, which can deadlock in a process forked after its import. "
            'Start the workers with multiprocessing.get_context("spawn"), or pass a data frame.'
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
