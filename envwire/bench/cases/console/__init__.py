"""The sections on the speed of the console: by game, in deep states, and under frequent resets."""
