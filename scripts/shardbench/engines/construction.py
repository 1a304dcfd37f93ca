"""Makes the engine and the writer that a run's settings name."""

from shardbench.engines.protocol import Engine, Setup
from shardbench.settings.common import Settings
from shardbench.specs.engines import ENGINES
from shardbench.specs.writers import WRITERS
from shardbench.writers.writer import Writer


def create_engine(setup: Setup[Settings]) -> Engine:
    engine: Engine = ENGINES[setup.settings.engine].construct(setup)
    return engine


def create_writer(engine: Engine, settings: Settings) -> Writer:
    writer: Writer = WRITERS[settings.writer].construct(engine, settings)
    engine.call_before_update(writer.before_update)
    return writer
