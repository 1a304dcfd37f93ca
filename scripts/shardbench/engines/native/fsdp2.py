"""torch's FSDP2. Like ZeRO-3, it gathers each block for each pass and reduces each micro-batch."""

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardbench.engines.composed.engine import ComposedEngine
from shardbench.engines.native import stock_fsdp
from shardbench.engines.native.torch_engine import TorchEngine
from shardbench.engines.protocol import Engine, Setup
from shardbench.engines.updater import Updater, torch_optimizer
from shardbench.models import factory
from shardbench.models.weights import Weights
from shardbench.settings.common import Settings
from shardbench.specs.layouts import PipelineSettings
from shardbench.training.tuning import fallbacks
from shardbench.training.tuning.fsdp import sharding


def create(setup: Setup[PipelineSettings]) -> Engine:
    layout = setup.settings.layout
    return ComposedEngine(setup, layout) if layout.is_composed else Fsdp2Engine(setup)


class Fsdp2Engine(TorchEngine):
    def __init__(self, setup: Setup[Settings]) -> None:
        settings, device = setup.settings, setup.device
        self.network = self._model = factory.build_on_meta(
            settings, device, compile_blocks=not settings.tuned
        )
        self.fallbacks = fallbacks.attach(self.network)
        weights = Weights(settings, self.network, device)
        weights.fill_buffers()
        mesh = init_device_mesh(device.type, (settings.ranks,))
        shard = self._shard_tuned if settings.tuned else self._shard_stock
        self._updater = shard(setup, weights, mesh)

    def _shard_tuned(self, setup: Setup[Settings], weights: Weights, mesh: DeviceMesh) -> Updater:
        settings = setup.settings
        _, optimizer = sharding.fully_shard(
            self.network,
            torch_optimizer(self.network.parameters(), settings),
            dtype=factory.DTYPES[settings.precision],
            clip=settings.clip,
            mesh=mesh,
            offload=settings.offload_param == "cpu",
            compile=factory.compiles(settings, setup.device),
            values=weights.starting_value,
        )
        return Updater(optimizer, dict.fromkeys(self.network.parameters(), 1))

    def _shard_stock(self, setup: Setup[Settings], weights: Weights, mesh: DeviceMesh) -> Updater:
        stock_fsdp.shard(self.network, self._model.blocks, setup, weights, mesh)
        copies = dict.fromkeys(self.network.parameters(), 1)  # every parameter is sharded
        return Updater.of(setup, copies, self.fallbacks)

    def in_force(self) -> dict[str, object]:
        return self._updater.in_force() | stock_fsdp.in_force(self.network)
