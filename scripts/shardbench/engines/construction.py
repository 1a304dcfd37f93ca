"""Makes the engine and the writer that a run's settings name."""

from shardbench.engines.protocol import Engine, HasSource, Setup
from shardbench.settings.common import Settings
from shardbench.specs.engines import ENGINES
from shardbench.specs.writers import WRITERS
from shardbench.specs.writers.direct import DirectSettings
from shardbench.specs.writers.stock import StockSettings
from shardbench.system.errors import RunError
from shardbench.writers.writer import DirectWriter, Writer


def create_engine(setup: Setup[Settings]) -> Engine:
    engine: Engine = ENGINES[setup.settings.engine].construct(setup)
    return engine


def create_writer(engine: Engine, settings: Settings) -> Writer:
    writer: Writer = WRITERS[settings.writer].construct(engine, settings)
    engine.call_before_update(writer.before_update)
    return writer


# The constructors that the writers' specs name. Each imports only the library that it needs.


def stock(engine: Engine, settings: StockSettings) -> Writer:
    from shardbench.engines.deepspeed.engine import DeepSpeedEngine
    from shardbench.engines.deepspeed.stock_writer import StockWriter

    assert isinstance(engine, DeepSpeedEngine)
    return StockWriter(engine.inner, settings)


def dcp(engine: HasSource, _settings: Settings) -> Writer:
    from shardbench.writers.dcp import DcpWriter

    return DcpWriter(engine.source(), background=False)


def dcp_async(engine: HasSource, _settings: Settings) -> Writer:
    from shardbench.writers.dcp import DcpWriter

    return DcpWriter(engine.source(), background=True)


def nvrx(engine: HasSource, _settings: Settings) -> Writer:
    try:
        from shardbench.writers.nvrx import NvrxWriter
    except ImportError as error:
        raise RunError("unsupported", f"the writer nvrx needs the extra `nvrx`: {error}") from None
    return NvrxWriter(engine.source())


def direct(engine: HasSource, settings: DirectSettings) -> Writer:
    return DirectWriter(engine.source(), settings.checkpoint_memory)
