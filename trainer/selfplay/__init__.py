"""Self-play: a learner, a pool of its past versions, and the games between them."""
