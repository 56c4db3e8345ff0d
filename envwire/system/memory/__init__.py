"""Mapped memory, private or shared. Read `mapping`, then `pages` and `split_pages`."""
