"""Plays a program, and notes all that the program can see. An engine's player adds the rest."""

import contextlib
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist

from shardbench import tuned
from support.own_loop import device
from support.programs import batches, models


class Lars(torch.optim.Optimizer):
    """Its update of a weight depends on the whole matrix."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    norms = [
                        tensor.square().sum().full_tensor() for tensor in (weight, weight.grad)
                    ]
                    ratio = (norms[0] / (norms[1] + 0.01)).sqrt().item()
                    weight.sub_(weight.grad, alpha=group["lr"] * ratio)


_OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.02, momentum=0.9, weight_decay=0.1),
    # With a smaller eps, these turn the rounding of a tiny gradient into a full step.
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.003, weight_decay=0.5, eps=0.01),
    "adam": lambda groups: torch.optim.Adam(groups, lr=0.003, weight_decay=0.1, eps=0.01),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, lr=0.003, initial_accumulator_value=1e-4),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, lr=0.001, eps=0.01, momentum=0.5),
    "lars": Lars,
}


class Player:
    def __init__(self, program, is_tuned):
        self.program, self.is_tuned = program, is_tuned
        self.dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[program.precision]
        self.model, self.blocks = models.build(program)
        self.trained = [name for name, p in self.model.named_parameters() if p.requires_grad]
        self.seen = []
        """Each a label, a tensor, and what rounding may add to a difference."""
        self._batches = 0
        self._unread = []
        """Outputs whose logits are read after the update."""

    def new_optimizer(self):
        trained = [self.model.get_parameter(name) for name in self.trained]
        decayed, others = trained[::2], trained[1::2]
        groups = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
        return _OPTIMIZERS[self.program.optimizer](groups)

    def play(self):
        self.start()
        start = self.weights()
        for name, *arguments in self.program.operations:
            getattr(self, name)(*arguments)
            if name == "step":
                while self._unread:
                    self.see("the logits after the update", self.real_logits(self._unread.pop()))
                for key, weight in self.weights().items():
                    self.see(f"the change of {key}", weight - start[key], self.rounding(weight))
        return self.seen

    def see(self, label, value, rounding=0.0):
        self.seen.append((label, torch.as_tensor(value).detach().float().cpu().clone(), rounding))

    def rounding(self, _weight):
        """By how much the engine's rounding of a weight may differ, whatever its change."""
        return 0.0

    def settle(self):
        """After a forward pass without a backward one."""

    def close(self):
        pass

    def editing(self, _parameters):
        return contextlib.nullcontext()

    def generating(self, _unwrapped):
        return contextlib.nullcontext()

    def forward(self, micro=None, call=None):
        self._batches += 1
        torch.manual_seed(self._batches)  # all ranks drop the same layers
        draw = torch.Generator().manual_seed(100 * self._batches + dist.get_rank())
        tokens = torch.randint(3, models.VOCAB, (2, 6), generator=draw).to(device())
        inputs, is_real = {"input_ids": tokens, "labels": tokens}, torch.ones_like(tokens).bool()
        if self.program.batches:
            inputs, is_real = self._uneven_batch(draw)
        if micro and self.program.model in models.OWN:
            inputs |= {"skipped": micro.skipped}
            inputs["probed"] = micro.block if micro.kind.startswith("inner") else None
            if micro.has_pixels:
                inputs["pixels"] = torch.randn(2, 6, 5, generator=draw).to(device())
        output = (call or self.call)(**inputs)
        loss = output["loss"]
        if self.program.reads_padding:
            loss = loss + output["logits"].float().square().mean()
        self.see("a loss", loss)
        return {"loss": loss, "logits": output["logits"], "is_real": is_real}

    def _uneven_batch(self, draw):
        """The ranks have different kinds at a time, and images all or none."""
        tokens = torch.randint(3, models.VOCAB, (batches.ROWS, batches.WIDTH), generator=draw)
        images = {}
        if self.program.model == "llava" and self._batches % 3:
            tokens[0, 2] = batches.IMAGE
            images["pixel_values"] = torch.randn(1, 3, 4, 4, generator=draw).to(self.dtype)
        kinds = self.program.batches
        kind = kinds[(self._batches + dist.get_rank()) % len(kinds)]
        inputs, is_real = batches.make(kind, tokens, draw)
        inputs = {
            k: v.to(device()) if torch.is_tensor(v) else v for k, v in (inputs | images).items()
        }
        return inputs, is_real.to(device())

    def real_logits(self, output):
        """With zeros at the padded positions, where the tuning may give others."""
        return output["logits"].float() * output["is_real"][..., None]

    # What a micro-batch may be.

    def plain(self, micro):
        self.backward(self.forward(micro)["loss"], micro)

    def reference_pass_between(self, micro):
        loss = self.forward(micro)["loss"]
        with torch.no_grad():
            self.forward()
        self.backward(loss, micro)

    def two_forward_passes(self, micro):
        self.backward(self.forward(micro)["loss"] - self.forward()["loss"] / 2, micro)

    def two_backward_passes(self, micro):
        output = self.forward(micro)
        self.backward(output["loss"], micro, retain_graph=True)
        self.backward(self.real_logits(output).square().mean(), micro)

    def interleaved(self, micro):
        first, second = self.forward(micro)["loss"], self.forward()["loss"]
        self.backward(first, micro)
        self.backward(second, micro)

    def discarded_forward_pass(self, micro):
        self.forward()
        self.plain(micro)

    def loss_on_logits(self, micro):
        output = self.forward(micro)
        self.backward(output["loss"] + self.real_logits(output).logsumexp(-1).mean(), micro)

    def logits_before_the_update(self, micro):
        output = self.forward(micro)
        self.backward(output["loss"], micro)
        self.see("the logits", self.real_logits(output))

    def logits_after_the_update(self, micro):
        self._unread.append(self.forward(micro))
        self.backward(self._unread[-1]["loss"], micro)

    def inner_value_too(self, micro):
        loss, inner = self._with_inner_value(micro)
        self.backward(loss + inner, micro)

    def inner_value_only(self, micro):
        loss, inner = self._with_inner_value(micro)
        self.backward(inner if inner.requires_grad else loss, micro)

    def _with_inner_value(self, micro):
        block = self.blocks[micro.block]
        if self.program.model in models.OWN:
            return self.forward(micro)["loss"], vars(block).pop("aside")
        values = [torch.zeros(1, device=device())]  # in case the block is dropped
        hook = block.self_attn.v_proj.register_forward_hook(lambda *call: values.append(call[2]))
        with hook:
            loss = self.forward(micro)["loss"]
        return loss, values[-1].float().square().mean()

    # What may come between the steps.

    def evaluate(self, mode):
        self.model.eval()
        if mode == "inference_mode" and not self.is_tuned:
            mode = "no_grad"  # the stock engines cannot train after it
        with getattr(torch, mode)():
            self.forward()
        self.model.train()
        self.settle()

    def empty_batch(self):
        """It comes last, since the stock engines may not go on after an error."""
        tokens = torch.ones(0, batches.WIDTH, dtype=torch.long, device=device())
        inputs = dict.fromkeys(("input_ids", "labels", "attention_mask"), tokens)
        try:
            self.see("a loss", self.call(**inputs, num_items_in_batch=9)["loss"])
        except Exception as error:
            self.see(f"the error {type(error).__name__}", [])

    def evaluate_without_adapters(self):
        with self.model.disable_adapter():
            self.evaluate("no_grad")

    def generate(self, unwrapped):
        self.model.eval()
        prompt = torch.full((1, 2), 5 + dist.get_rank(), device=device())
        with self.generating(unwrapped):
            generated = self.model.generate(
                input_ids=prompt,
                min_new_tokens=2,
                max_new_tokens=2,
                output_logits=True,
                return_dict_in_generate=True,
            )
        self.see("the first generated logits", generated.logits[0])
        self.model.train()
        self.settle()

    def _name_at(self, share):
        return self.trained[int(share * len(self.trained))]

    def freeze(self, share, extent):
        name = self._name_at(share)
        if extent == "parameter":
            self.model.get_parameter(name).requires_grad = False
        elif extent == "module":
            self.model.get_submodule(name.rpartition(".")[0]).requires_grad_(False)
        else:
            self.blocks[int(share * len(self.blocks))].requires_grad_(False)

    def unfreeze(self):
        for name in self.trained:
            self.model.get_parameter(name).requires_grad_(True)

    def edit(self, share, way):
        name = self._name_at(share)
        parameter = self.model.get_parameter(name)
        if way == "named_parameters":
            parameter = dict(self.model.named_parameters())[name]
        with self.editing([parameter]), torch.no_grad():
            (parameter.data if way == "data" else parameter).mul_(0.5)  # exact in any precision

    def merge_and_unmerge(self):
        with self.editing(list(self.model.parameters())):
            self.model.merge_adapter()
        self.evaluate("no_grad")
        with self.editing(list(self.model.parameters())):
            self.model.unmerge_adapter()

    def merge_and_unload(self):
        with self.editing(list(self.model.parameters())):
            self.model = self.model.merge_and_unload()
        with torch.no_grad():
            self.forward(call=self.model.eval())
        self.settle()

    def save_pretrained(self):
        self.settle()
        with self.shared_folder() as folder:
            tuned.save_pretrained(self.model, folder)
            (file,) = Path(folder).glob("*.safetensors")
            for name, weight in sorted(safetensors.torch.load_file(file).items()):
                self.see(f"the saved {name}", weight)

    def save_and_go_on(self, way):
        """A step that is then undone, as when a program returns to its best state."""
        with self.shared_folder() as folder:
            saved = self.save(way, folder)
            self.step(*next(op[1:] for op in self.program.operations if op[0] == "step"))
            self.evaluate("no_grad")
            self.load(way, folder, saved)

    @contextlib.contextmanager
    def shared_folder(self):
        with tempfile.TemporaryDirectory() as own:
            folders = [own]
            dist.broadcast_object_list(folders)
            yield folders[0]
            dist.barrier()
