"""From an experiment file to a list of runs. Never imports torch."""
