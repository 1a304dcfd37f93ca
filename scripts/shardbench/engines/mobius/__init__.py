"""Streams a model from host memory through the devices. docs/mobius.md gives the method."""
