"""The worker loop and its back ends."""
