"""Connections and the pool."""
