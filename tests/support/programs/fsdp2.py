"""The player for FSDP2. The stock one has fp32 shards and a unit for each block."""

import contextlib
import copy
from dataclasses import replace
from functools import cache

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from shardbench import tuned
from support.own_loop import device, with_fixed_addresses
from support.programs import models
from support.programs.player import Player


@cache
def _mesh(has_replicas):
    ranks = dist.get_world_size()
    if not has_replicas:
        return dist.init_device_mesh(device().type, (ranks,))
    shape = (2, ranks // 2) if ranks % 2 == 0 else (ranks, 1)
    return dist.init_device_mesh(device().type, shape, mesh_dim_names=("replica", "shard"))


class Fsdp2Player(Player):
    other = None
    """A second model of the process, which learns from the same losses."""

    def __init__(self, program, is_tuned):
        if not is_tuned and program.recomputes and program.has_pass("two_forward_passes"):
            # With reentrant checkpoints, stock FSDP2 loses the gradient of one of the two passes.
            program = replace(program, recomputes="as usual")
        super().__init__(program, is_tuned)

    def start(self):
        options = dict(self.program.options)
        options["mesh"] = _mesh(options.pop("replicas", False))
        if self.is_tuned:
            is_fixed = self.program.as_on_a_gpu
            with with_fixed_addresses() if is_fixed else contextlib.nullcontext():
                _, self.optimizer = tuned.fully_shard(
                    self.model,
                    self.new_optimizer(),
                    dtype=self.dtype,
                    clip=self.program.clip,
                    compile=is_fixed,
                    unpad=self.program.unpad,
                    **options,
                )
        else:
            self._shard_as_stock(**options)
        self.call = self.model

    def _shard_as_stock(self, mesh, offload=False, reshard_after_forward=True):
        options = {"mesh": mesh, "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=self.dtype)}
        if offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device().type == "cuda")
        for block in self.blocks:
            fsdp.fully_shard(block, reshard_after_forward=reshard_after_forward, **options)
        fsdp.fully_shard(self.model, **options)
        if hasattr(self.model, "generate"):
            fsdp.register_fsdp_forward_method(self.model, "generate")
        self.optimizer = self.new_optimizer()
        self.root = self.model
        with torch.no_grad():  # it cannot later train a block that is frozen in its first pass
            tokens = torch.ones(1, 2, dtype=torch.long)
            self.model(input_ids=tokens, labels=tokens)
        self.settle()

    def weights(self):
        named = self.model.named_parameters()
        return {name: p.to_local().detach().float().cpu().clone() for name, p in named}

    def backward(self, loss, micro, retain_graph=False):
        if self.other:
            loss = loss * self.other.forward()["loss"] / 4
        if not self.is_tuned and micro.kind.startswith("inner"):
            self.blocks[micro.block].unshard()  # stock FSDP2 sees only the block's output
        (loss / self.program.accumulation).backward(retain_graph=retain_graph)

    def step(self, passes, zeroing):
        for micro in passes:
            syncs = micro.through_engine or micro is passes[-1]
            self.model.set_requires_gradient_sync(syncs)
            getattr(self, micro.kind)(micro)
        self.update(zeroing)
        if self.other:
            self.other.update(zeroing)

    def update(self, zeroing):
        self.settle()
        for name, parameter in self.model.named_parameters():
            gradient = parameter.grad
            # A lone number may be what is left of large terms that cancel.
            rounding = torch.finfo(self.dtype).eps / 4 * (parameter.numel() == 1)
            shard = [] if gradient is None else gradient.to_local()
            self.see(f"the gradient of {name}", shard, rounding)
        if self.program.clip and not self.is_tuned:
            with_gradients = [p for p in self.model.parameters() if p.grad is not None]
            norm = torch.nn.utils.clip_grad_norm_(with_gradients, self.program.clip)
        self.optimizer.step()
        if self.program.clip:
            norm = self.optimizer.grad_norm if self.is_tuned else norm
            self.see(
                "the gradient's norm", norm.full_tensor() if hasattr(norm, "full_tensor") else norm
            )
        owner = self.model if zeroing == "model" else self.optimizer
        owner.zero_grad(set_to_none=zeroing != "zeros")

    def settle(self):
        """After a forward pass, stock FSDP2 shows copies of some weights, and loses writes to them.

        A careful program reshards. Ours must not need that.
        """
        if not self.is_tuned:
            for module in (*self.blocks, self.root):
                module.reshard()

    def merge_and_unload(self):
        """What PEFT returns is no root of stock FSDP2, so it can only be saved."""
        self.model = self.model.merge_and_unload()
        for name, weight in self.model.state_dict().items():
            self.see(f"the merged {name}", weight.to_local())

    def _state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def save(self, way, folder):
        if way == "state_dict":
            return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        if self.program.model in models.OWN:
            return dcp.save(self.model.state_dict(), checkpoint_id=folder)
        return copy.deepcopy(self._state())

    def load(self, way, folder, saved):
        if way == "state_dict":
            self.model.load_state_dict(saved[0])
            self.optimizer.load_state_dict(saved[1])
        elif self.program.model in models.OWN:
            dcp.load(self.model.state_dict(), checkpoint_id=folder)
        else:
            model, optimizer = saved["model"], saved["optimizer"]
            set_state_dict(
                self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
            )

    def second_engine(self, _destroys):
        if self.other is None:
            program = replace(self.program, model="tensors", layers=16, recomputes=None)
            program = replace(program, batches=())
            self.other = Fsdp2Player(program, self.is_tuned)
            self.other.seen = self.seen
            self.other.start()
