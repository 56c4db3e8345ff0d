"""The models. Read `agent`, which joins `encoders` and `heads`."""
