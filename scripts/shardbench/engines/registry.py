"""The engines by name. Each is imported only when a run uses it."""

import importlib

from shardbench.engines.protocol import Engine, Setup

ENGINES = {"deepspeed": "shardbench.engines.deepspeed.engine:DeepSpeedEngine"}


def create(setup: Setup) -> Engine:
    module, _, name = ENGINES[setup.settings.engine].partition(":")
    engine: Engine = getattr(importlib.import_module(module), name)(setup)
    return engine
