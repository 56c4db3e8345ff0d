"""The commands of `envwire`. Each imports what it needs when it runs, so that start-up is quick."""
