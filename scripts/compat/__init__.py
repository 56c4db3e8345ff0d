"""The parts of `make compat`, which scripts/check_compat.py puts together.

installs.py builds the release and starts processes from either version. The other modules run
in those processes, so they use only what was public in the release:

- plays.py drives a daemon as a client.
- files.py writes what users store, and goes on from it; pickles.py and checkpoints.py add to it.
- fingerprints.py reduces the results to text that can be stored and compared.
- envs.py and moves.py have what these play with, and reports.py hands their results back.
"""
