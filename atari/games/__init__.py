"""What is known of each game without running it. `roms` finds a game by its name."""
