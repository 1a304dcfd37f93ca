"""The player for DeepSpeed's ZeRO-3."""

import contextlib
from unittest import mock

import deepspeed
import torch
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.runtime.zero.stage3 import unwrap_model_for_generation
from deepspeed.utils import safe_get_local_fp32_param

from shardbench import tuned
from shardbench.training.tuning.zero import units
from support.programs.player import Player

_ROUNDING = {"second_engine", "merge_and_unmerge", "save_and_go_on", "freeze"}


def with_fixed_addresses():
    """As for CUDA graphs."""
    scheduler = units.ZeroScheduler
    return mock.patch.object(units, "ZeroScheduler", lambda *given, **_: scheduler(*given, True))


class Zero3Player(Player):
    def start(self):
        program = self.program
        zero = {"stage": 3, "stage3_param_persistence_threshold": 30, "reduce_bucket_size": 20_000}
        zero["memory_efficient_linear"] = False  # else it stays in the process for later programs
        zero |= program.options
        # The stock engine gets what it needs to get through, which does not change its results.
        if not self.is_tuned:  # else its planning takes half of the time
            zero["stage3_max_reuse_distance"] = 0
        reduces_itself = not self.is_tuned or "offload_param" in zero
        if reduces_itself and program.recomputes == "reentrant":
            zero["reduce_bucket_size"] = 1
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": program.accumulation,
            "gradient_clipping": program.clip,
            "bf16": {"enabled": program.precision == "bf16"},
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        arguments = {"model": self.model, "optimizer": self.new_optimizer(), "config": config}
        if not self.is_tuned:
            self.call, *_ = deepspeed.initialize(**arguments)
            return
        with with_fixed_addresses() if program.as_on_a_gpu else contextlib.nullcontext():
            self.call, *_ = tuned.initialize(
                **arguments, compile=program.as_on_a_gpu, unpad=program.unpad
            )

    def close(self):
        self.call.destroy()

    def weights(self):
        found = {}
        for name, parameter in self.model.named_parameters():
            shard = safe_get_local_fp32_param(parameter) if name in self.trained else None
            shard = parameter.ds_tensor if shard is None else shard
            real = max(0, parameter.ds_numel - self.call.global_rank * len(shard))
            found[name] = shard[:real].detach().float().cpu().clone()
        return found

    def rounding(self, weight):
        """These round the masters or the merged weights to bf16, or hide a master."""
        names = {operation[0] for operation in self.program.operations}
        if self.dtype == torch.float32 or not names & _ROUNDING:
            return 0.0
        return weight.norm() * torch.finfo(self.dtype).eps / 2

    def backward(self, loss, micro, retain_graph=False):
        # DeepSpeed follows `loss.backward()` only while it has one for each forward pass.
        if micro.through_engine or self.program.has_pass("two_forward_passes", "interleaved"):
            self.call.backward(loss, retain_graph=retain_graph)
        else:
            loss.backward()

    def step(self, passes, _zeroing):
        for micro in passes:
            getattr(self, micro.kind)(micro)
            self.call.step()
        self.see("the gradient's norm", self.call.get_global_grad_norm())

    def evaluate(self, mode):
        if mode == "inference_mode" and "offload_param" in self.program.options:
            mode = "no_grad"  # DeepSpeed's own hooks cannot train after it
        super().evaluate(mode)

    def settle(self):
        """Stock ZeRO-3 cannot edit or save what a pass without a backward one has left gathered."""
        if not self.is_tuned:
            self.call.empty_partition_cache()

    def editing(self, parameters):
        self.settle()
        return deepspeed.zero.GatheredParameters(parameters, modifier_rank=0)

    def generating(self, unwrapped):
        return unwrap_model_for_generation(self.call) if unwrapped else contextlib.nullcontext()

    def save(self, _way, folder):
        self.call.save_checkpoint(folder)

    def load(self, way, folder, _saved):
        self.call.load_checkpoint(folder, load_optimizer_states=way == "checkpoint")

    def second_engine(self, destroys):
        self.unfreeze()
        self.call.empty_partition_cache()
        if destroys or not self.is_tuned:  # DeepSpeed's own hooks would stay
            self.call.destroy()
        self.start()

    def offload_states(self):
        kinds = [OffloadStateTypeEnum.lp_grads]
        if not self.program.adapters:  # DeepSpeed fails at frozen weights
            kinds.append(OffloadStateTypeEnum.lp_params)
        self.call.offload_states(include=kinds, pin_memory=False)
        self.call.reload_states()
