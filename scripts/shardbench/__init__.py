"""Benchmarks of sharded training and checkpoints.

The public interface is the command line, the settings and the Parquet columns.
The Python modules are internal.
"""

__version__ = "0.1.0"
