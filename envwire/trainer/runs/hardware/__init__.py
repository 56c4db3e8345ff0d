"""Where a run computes: its `devices` and their `cuda_graphs`, its `ranks` and their `launch`."""
