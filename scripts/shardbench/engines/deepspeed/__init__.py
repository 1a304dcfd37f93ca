"""ZeRO stages 0 to 3 on DeepSpeed."""
