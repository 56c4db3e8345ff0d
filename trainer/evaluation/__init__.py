"""The scores of any policy over whole games, and a `video` of them."""
