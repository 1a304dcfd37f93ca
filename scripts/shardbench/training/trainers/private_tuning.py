"""The part of our Trainer that tunes a model on one device or under DDP, and keeps the GPU busy.

It overrides private methods of transformers' Trainer, since no callback sees the prepared model,
a step's micro-batches together, or the loop's waits for the device.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardbench.system.errors import TuningError
from shardbench.system.patching import replaced
from shardbench.training.contract import structure
from shardbench.training.internals import private_fsdp, private_torch
from shardbench.training.trainers.cached_walks import CachedWalks
from shardbench.training.trainers.frozen_heap import FrozenHeap
from shardbench.training.trainers.private_sharding import our_sharding
from shardbench.training.tuning import causal_loss, fallbacks, merging, patches
from shardbench.training.tuning.merging import Merger
from shardbench.training.tuning.model import Parts, tune_blocks, tune_head
from shardbench.training.tuning.unsharded import prepare

_SWITCHES = ("compile", "cuda_graphs", "unpad", "fuse_head", "auto_recompute", "merge")
_WORDS = (("unpad", "always"), ("auto_recompute", "offload"))
# Their steps call the model once for each micro-batch, as it came, and leave the gradients alone.
_PLAIN_STEPS = (
    "shardbench.",
    "transformers.trainer",
    "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer",
)
_STEP_METHODS = {
    "training_step",
    "compute_loss",
    "_compute_loss",
    "_prepare_inputs",
    "_prepare_input",
}


class TuningTrainer(transformers.Trainer):  # type: ignore[misc]
    tuning: bool | Mapping[str, bool | str] = True
    """False for no tuning, or some of its switches, as in `{"unpad": False}`."""

    _is_stock = False
    _merger: Merger | None = None

    def _switches(self, *without: str) -> dict[str, Any]:
        switches = {} if isinstance(self.tuning, bool) else self.tuning
        is_valid = isinstance(switches, Mapping) and all(
            type(on) is bool or (name, on) in _WORDS for name, on in switches.items()
        )
        if not is_valid or switches.keys() - _SWITCHES:
            raise TuningError(
                f"tuning must be True, False, or a dictionary from some of {', '.join(_SWITCHES)} "
                f"to True or False, not {self.tuning!r}"
            )
        return {name: on for name, on in switches.items() if name not in without}

    @contextmanager
    def _tuning_for_one_run(self) -> Iterator[None]:
        """Afterwards an unsharded model is as the stock Trainer leaves it, to merge or export."""
        with ExitStack() as self._untune:
            yield

    def _our_sharding(self) -> AbstractContextManager[None]:
        return (
            nullcontext() if self.tuning is False else our_sharding(self, self._switches("merge"))
        )

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        with self._our_sharding():  # before any training, this is what shards the model
            return super().evaluation_loop(*arguments, **keywords)

    def _prepare_for_training(self, *arguments: Any, **keywords: Any) -> Any:
        model, loader = super()._prepare_for_training(*arguments, **keywords)
        if self.tuning is False:
            fallbacks.attach(self.model).reasons["all"] = "trainer.tuning is False"
        elif not self._is_stock:
            if not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
                self._tune_unsharded(model)
            self._tune_reference()
            self._start_merging(model)
            if self.args.dataloader_pin_memory and hasattr(loader, "_non_blocking"):
                loader._non_blocking = self.args.device.type == "cuda"
        return model, loader

    def _tune_unsharded(self, wrapped: nn.Module) -> None:
        switches = self._switches("cuda_graphs", "merge")
        try:
            layout = getattr(self.accelerator, "parallelism_config", None)
            if layout and layout.non_data_parallel_size > 1:
                raise TuningError("Accelerate splits the model or its samples between the ranks")
            prepare(wrapped, None, **switches)
        except TuningError as error:
            fallbacks.attach(self.model).add("all", str(error))
            return
        self._untune.callback(patches.remove_from, self.model)

    def _tune_reference(self) -> None:
        """Of TRL's DPO and its like. It should round as the model does that it is compared with.

        It stays sharded as TRL has sharded it: as one unit of FSDP2, or by DeepSpeed's own hooks.
        """
        model = getattr(self, "ref_model", None)
        if not isinstance(model, nn.Module) or "all" in fallbacks.attach(self.model).reasons:
            return
        model = self.accelerator.unwrap_model(model)
        if not set(model.modules()).isdisjoint(self.model.modules()):
            return  # it is the model itself, or shares its layers
        blocks = structure.find_blocks(model)
        switches = {"compile": self.args.device.type == "cuda"} | self._switches(
            "cuda_graphs", "merge"
        )
        if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
            switches["compile"] = False  # the hooks are inside the blocks
        patches.remove_from(model)  # those of an attempt with a larger batch
        self._untune.callback(patches.remove_from, model)
        if self.is_fsdp_enabled and self.accelerator.is_fsdp2:
            private_fsdp.leave_outputs_uncast(model)
            private_fsdp.compile_as_plain_modules(model)
        fallbacks.attach(model, shared=fallbacks.attach(self.model))
        tune_head(model, Parts(**switches))
        if blocks:
            tune_blocks(model, blocks, Parts(**switches))

    def _start_merging(self, wrapped: nn.Module) -> None:
        merger, self._merger = merging.of(self.model), None
        is_wanted = (
            self._switches().get("merge", True) and self.args.gradient_accumulation_steps > 1
        )
        if not (merger and is_wanted):
            return
        reasons = [self._why_not_merge(wrapped)]
        if self.args.world_size > 1 and (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            merger.agrees_on = self.args.device
            reasons = gather_object(reasons)  # a callback may be on one rank only
        if reason := next(filter(None, reasons), None):
            fallbacks.attach(self.model).add("merging", reason)
            return
        self._untune.enter_context(replaced(self, "_merger", merger))
        self._untune.callback(merger.expect, [])

    def _own_step_method(self) -> str | None:
        for kind in type(self).__mro__:
            for name in sorted(vars(kind).keys() & _STEP_METHODS):
                if not kind.__module__.startswith(_PLAIN_STEPS):
                    return f"{kind.__name__}.{name}"
        return "compute_loss" if "compute_loss" in vars(self) else None

    def _why_not_merge(self, wrapped: nn.Module) -> str | None:
        """Whatever might read the gradients or change the model between two micro-batches."""
        if method := self._own_step_method() or next(iter(vars(self).keys() & _STEP_METHODS), None):
            return f"{method} may treat each micro-batch in its own way"
        for callback in self.callback_handler.callbacks:
            function = getattr(callback.on_substep_end, "__func__", None)
            if function is not transformers.TrainerCallback.on_substep_end:
                return f"{type(callback).__name__} runs between the micro-batches"
        if any(map(private_torch.has_gradient_hooks, self.model.parameters())):
            return "hooks on the weights see each micro-batch's gradient"
        if torch.are_deterministic_algorithms_enabled():
            return "the free memory would decide how the gradients are rounded"
        syncs_each = self.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        if syncs_each or getattr(wrapped, "static_graph", False):
            return "DDP expects every gradient in every backward pass"
        return None

    def get_batch_samples(self, *arguments: Any, **keywords: Any) -> Any:
        batches, labels = super().get_batch_samples(*arguments, **keywords)
        if self._merger:
            self._merger.expect(batches if all(isinstance(own, Mapping) for own in batches) else [])
        return batches, labels

    def compute_loss(
        self,
        model: Any,
        inputs: Any,
        return_outputs: bool = False,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        with nullcontext() if return_outputs else self._reading_only_the_loss():
            return super().compute_loss(model, inputs, return_outputs, *arguments, **keywords)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *arguments: Any, **keywords: Any
    ) -> Any:
        is_known = prediction_loss_only and not self._own_step_method()
        with self._reading_only_the_loss() if is_known else nullcontext():
            return super().prediction_step(
                model, inputs, prediction_loss_only, *arguments, **keywords
            )

    def _reading_only_the_loss(self) -> AbstractContextManager[None]:
        """Unless a module of the user's around the causal LM, or a loss of theirs, reads more."""
        if (
            self.compute_loss_func
            or self.label_smoother
            or not patches.runs_library_code(self.model)
        ):
            return nullcontext()
        return causal_loss.only_the_loss()

    @contextmanager
    def _without_waits(self) -> Iterator[None]:
        """After each micro-batch the loop waits for the device, to see whether the loss is finite,
        and then counts the model's parameters. The GPU would idle through that, the clipping, the
        optimizer's launches and the next batch's collation. So the device does the filtering."""
        if self.tuning is False:
            yield
            return
        step, count_flops, filter_off = self.training_step, self.floating_point_ops, ExitStack()
        walks, heap = CachedWalks(self.model_wrapped, self.model), FrozenHeap()

        def training_step(*arguments: Any, **keywords: Any) -> Tensor:
            wrapped = self.model_wrapped
            # In a world of one, Accelerate has DDP expect all gradients from every micro-batch.
            is_early = (
                isinstance(wrapped, DistributedDataParallel) and not self.accelerator.sync_gradients
            )
            with (
                wrapped.no_sync() if self._merger and is_early else nullcontext(),
                walks.setting_the_mode(),
            ):
                loss: Tensor = step(*arguments, **keywords)
            # After one step the compiler has made its objects. A CPU's steps dwarf a collection.
            if self.accelerator.sync_gradients and loss.is_cuda:
                heap.freeze()
            if self.args.logging_nan_inf_filter and loss.device == self._tr_loss.device:
                steps = 1 + self.state.global_step - self._globalstep_last_logged
                loss = torch.where(loss.isfinite(), loss, self._tr_loss / steps)
                filter_off.enter_context(replaced(self.args, "logging_nan_inf_filter", False))
            return loss

        def floating_point_ops(inputs: Any) -> Any:
            filter_off.close()  # this is the loop's next call, so nothing else sees the change
            with walks.counting():
                return count_flops(inputs)

        with (
            filter_off,
            closing(heap),
            replaced(self, "training_step", training_step),
            replaced(self, "floating_point_ops", floating_point_ops),
        ):
            yield
