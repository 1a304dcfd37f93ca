"""The tuning of torch's FSDP2."""
