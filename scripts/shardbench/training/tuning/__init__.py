"""What makes a model train faster under ZeRO-3 and FSDP2. It knows nothing of experiments."""
