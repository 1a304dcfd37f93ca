"""Starts a run's ranks, watches them, and turns their ending into a row. Never imports torch."""
