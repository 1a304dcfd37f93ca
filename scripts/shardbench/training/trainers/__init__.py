"""Our tuning and the direct writer inside transformers' Trainer."""
