"""Where training computes: `devices`, `cuda_graphs`, and the `ranks` that `launch` starts."""
