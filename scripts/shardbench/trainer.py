"""transformers' Trainer, with our tuning and the direct writer. See docs/trainers.md.

from shardbench.trainer import Trainer
"""

from shardbench.training.trainers.private_trainer import Trainer

__all__ = ["Trainer"]
