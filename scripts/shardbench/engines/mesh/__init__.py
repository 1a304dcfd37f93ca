"""torch's own kinds of parallelism on one device mesh. Start with engine.py, or docs/layouts.md."""
