"""Multi-agent envs in a worker: several seats behind one row."""
