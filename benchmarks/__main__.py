"""Time the jobs whose names contain a word, beside their peers, and check that the answers agree.

Each ratio is the fastest peer's time over ours. When a sweep job reads a file, the peer's time
includes polars' time to read it.
"""

import argparse
import sys
import tempfile
import warnings

from benchmarks import harness
from benchmarks.datasets import make_mixed_table
from benchmarks.harness import format_duration, measure_median_time, time_peers
from benchmarks.interfaces import INTERFACES
from benchmarks.registry import load_jobs


def run_job(job, table, interfaces, peer_word):
    """Print the job's row of the table, and return whether every peer agrees with our answer."""
    case = job.build() if table is None else job.build(table)
    timings, answer = {}, None
    with tempfile.TemporaryDirectory() as directory:
        for interface, call, read in case.iterate_calls(table, directory):
            if interface in case.interfaces and interface in interfaces:
                seconds, result = measure_median_time(call)
                timings[interface] = seconds, measure_median_time(read)[0] if read else 0
                answer = case.answer(result) if answer is None else answer
    if not timings:
        return True
    peers = [peer for peer in case.peers if peer_word.lower() in peer.name.lower()]
    peer_timings, all_agree = time_peers(peers, answer)
    ratios = {
        interface: f"{(peer_timings[0][0] + read_seconds) / seconds:.1f}x"
        for interface, (seconds, read_seconds) in timings.items()
        if peer_timings
    }
    row = [
        job.name,
        job.size or f"{len(table):,}",
        format_duration(next(iter(timings.values()))[0]),
    ]
    row.append("; ".join(description for _, description in peer_timings))
    row += [ratios.get(interface, "") for interface in interfaces]
    print(f"| {' | '.join(row)} |", flush=True)
    return all_agree


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--peer", default="", help="run only the peers whose names contain this")
    parser.add_argument("--sweep", action="store_true", help="run the jobs that take any size")
    parser.add_argument("--rows", nargs="+", type=float, default=[100, 1e4, 1e6])
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tables, interfaces, ratio_columns = [None], ["fixed"], ["Ratio"]
    if options.sweep:
        harness.MIN_TOTAL_SECONDS = 0.15
        warnings.simplefilter("ignore")  # peers warn about these columns on every call
        tables = [make_mixed_table(int(row_count), options.seed) for row_count in options.rows]
        interfaces = ratio_columns = options.through
    header = ["Job", "Size", "hatmatrix", "Peers (difference in the answer)", *ratio_columns]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    agreements = [
        run_job(job, table, interfaces, options.peer)
        for job in load_jobs()
        if (job.size is None) == options.sweep
        and any(word.lower() in job.name.lower() for word in options.words)
        for table in tables
    ]
    return not all(agreements)


sys.exit(main())
