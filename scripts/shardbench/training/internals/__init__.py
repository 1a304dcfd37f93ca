"""Every use of a private name of torch, DeepSpeed or transformers, each with its reason.

ruff refuses such names in the rest of the package, and tests/internals/ fails when one goes from
its library. A name that we read with a default belongs here too, since its loss would be silent.
"""
