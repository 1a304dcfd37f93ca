"""The checkpoint writers that the benchmark compares, and its checks of what they wrote."""
