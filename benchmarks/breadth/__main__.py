"""Workloads, each beside the peers that a user would write.

Names that begin with p_ are other people's SDEs, i_ our interfaces on small and large input, s_ studies, and u_ SDEs
that were not used in tuning. Times are CPU time on one thread, after a warm-up. So the peers' compilation is left out,
and whatever we repeat in each call is in. A lead is the fastest peer's time over ours. z is the largest z-score of the
end means and variances against the first peer; 3 to 4 is usual for large d. It needs the `bench` and `torch` extras.
"""

import argparse
import os
import sys
from pathlib import Path

ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "PJRT_NPROC": "1",  # the size of XLA's pool of threads
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}


def main() -> None:
    parser = argparse.ArgumentParser("python benchmarks/breadth", description=__doc__, allow_abbrev=False)
    parser.add_argument("patterns", nargs="*", default=["[pis]_*"], help="such as p_heston; by default all but 'u_*'")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--save", type=Path, metavar="FILE", help="store the times as JSON")
    mode.add_argument("--ours", type=Path, metavar="FILE", help="time only our side, against the stored peers' times")
    mode.add_argument("--load", type=Path, metavar="FILE", help="time nothing, and report or plot the stored times")
    mode.add_argument("--threads", action="store_true", help="time our side by the wall clock, on one thread and two")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the leads")
    parser.add_argument("--pilot", action="store_true", help="add the share of our time in the step's pilot run")
    options = parser.parse_args()
    if options.threads and (options.plot or options.pilot):
        parser.error("--threads goes with neither --plot nor --pilot")
    if not options.threads:
        os.environ.update(ONE_THREAD)

    # Python has put this folder on the path. The package and timing.py are found from the one above it.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    from breadth import runner  # The libraries read their numbers of threads when they are imported.

    runner.main(options)


main()
