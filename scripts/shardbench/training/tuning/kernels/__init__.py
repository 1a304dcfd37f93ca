"""Attention and linear attention as operators, each of which chooses its kernel on the device."""
