"""The parts of `make compat`, which scripts/check_compat.py puts together.

- releases.py installs a released commit, and starts processes of that release or of today's code.
- manual.py runs the examples of the released manual.

The other modules run inside those processes, so they use only what every release made public:

- files.py writes each kind of file that users store, and resumes from such files. pickles.py and
  checkpoints.py hold its cases for pickles and training checkpoints.
- fingerprints.py reduces results to text that can be stored and compared.
- envs.py and play.py are their helpers: a small env, and seeded random play.
"""
