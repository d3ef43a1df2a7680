import os

# Seconds after which a process counts as hung: far more than a slow and busy machine needs.
HUNG = 1500


def short():
    """Seconds for a deadline that is meant to pass, but not while its group is being set up."""
    return 2 * max(1, os.getloadavg()[0] / len(os.sched_getaffinity(0)))
