"""Benchmarks of sharded training and checkpoints.

The public interface is the command line, the settings, the Parquet columns, and the modules
`tuned`, `direct`, `trainer`, `mobius` and `results`. The other modules are internal.
"""

__version__ = "0.2.0"
