"""Our own writer. docs/checkpoints.md describes its format and its guarantees."""
