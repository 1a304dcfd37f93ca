"""The tuning of a DeepSpeed engine."""
