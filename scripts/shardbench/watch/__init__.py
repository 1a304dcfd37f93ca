"""Watches a person's own training program from inside its process. See docs/scripts.md.

A copy of this folder runs in that program's interpreter, under the name `shardbench_watch`. So it
needs only the standard library of Python 3.9, imports nothing else of ours, and leaves it to the
program to import torch. It notes what it sees, and `records/watched.py` draws the conclusions.
"""

from .steps import STEPS

state = STEPS.state
