"""The player for `tuned.prepare`. The stock one is plain PyTorch, alone or under DDP."""

import contextlib
import copy

import torch
from torch.nn.parallel import DistributedDataParallel

from shardbench import tuned
from support.own_loop import device
from support.programs.player import Player


class UnshardedPlayer(Player):
    def start(self):
        options = self.program.options
        self.autocasts = self.dtype != torch.float32 and options.get("autocast", False)
        self.wrapped = self.model.to(device(), torch.float32 if self.autocasts else self.dtype)
        if options.get("ddp"):
            self.wrapped = DistributedDataParallel(self.model, find_unused_parameters=True)
        self.optimizer = self.new_optimizer()
        self.second_engine(False)

    def second_engine(self, _destroys):
        if self.is_tuned:
            tuned.prepare(
                self.wrapped,
                self.optimizer,
                compile=self.program.as_on_a_gpu,
                unpad=self.program.unpad,
            )

    def call(self, **inputs):
        with torch.autocast(device().type, self.dtype, enabled=self.autocasts):
            return self.wrapped(**inputs)

    def weights(self):
        return {name: p.detach().float().cpu().clone() for name, p in self.model.named_parameters()}

    def rounding(self, weight):
        """A weight in bf16 has no master, so its update may round either way."""
        if self.autocasts or self.dtype == torch.float32:
            return 0.0
        return weight.norm() * torch.finfo(self.dtype).eps / 2

    def backward(self, loss, _micro, retain_graph=False):
        (loss / self.program.accumulation).backward(retain_graph=retain_graph)

    def step(self, passes, zeroing):
        for micro in passes:
            syncs = micro.through_engine or micro is passes[-1] or self.wrapped is self.model
            with contextlib.nullcontext() if syncs else self.wrapped.no_sync():
                getattr(self, micro.kind)(micro)
        for name, parameter in self.model.named_parameters():
            # A lone number may be what is left of large terms that cancel.
            rounding = torch.finfo(self.dtype).eps / 4 * (parameter.numel() == 1)
            gradient = [] if parameter.grad is None else parameter.grad
            self.see(f"the gradient of {name}", gradient, rounding)
        if self.program.clip:
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.program.clip)
            self.see("the gradient's norm", norm)
        self.optimizer.step()
        owner = self.model if zeroing == "model" else self.optimizer
        owner.zero_grad(set_to_none=zeroing != "zeros")

    def save(self, _way, _folder):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def load(self, _way, _folder, saved):
        self.model.load_state_dict(saved[0])
        self.optimizer.load_state_dict(saved[1])
