"""Tensor and pipeline parallelism, for a person's own loop and for the mesh engine alike.

`partition` says what a rank holds of a model. `tensor_parallel` and `stages` cut it that way, and
tuning/fsdp shards what is left.
"""
