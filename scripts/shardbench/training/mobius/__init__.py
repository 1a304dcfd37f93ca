"""Streams a model from host memory through the devices. Start with trainer.py, or docs/mobius.md.

A model is a chain of layers, into which training/contract/ splits one that comes in one piece.

Before training, `profile` measures the layers, `schedule` predicts a plan's memory and time,
`search` finds the best plan, and `planning` ties these together and orders the ranks.

In a step, `passes` runs the stages and `gradients` starts their updates, which `background` runs
with the optimizer of `updates` or `compact`. Between steps, `access` lets the model's owner use its
parameters.
"""
