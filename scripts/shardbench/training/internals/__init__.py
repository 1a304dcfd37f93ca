"""The private names of torch, DeepSpeed and transformers that we use, each with its reason.

ruff refuses such names outside files called private_*.py, and tests/internals/ checks what each
does. A name that we read with a default belongs here too, since its loss would be silent.
"""
