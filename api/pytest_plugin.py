"""Fixtures that pytest finds by itself once envwire is installed."""
