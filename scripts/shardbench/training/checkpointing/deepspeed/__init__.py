"""The direct writer under a DeepSpeed engine."""
