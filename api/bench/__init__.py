"""Measures envwire beside its peers."""
