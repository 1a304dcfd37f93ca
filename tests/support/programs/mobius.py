"""Draws a program of what people do with Mobius, and plays it there and in plain PyTorch."""

import contextlib
import copy
import random
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peft
import torch
from safetensors.torch import load_file

from support import mobius_models as models


class Setup(NamedTuple):
    family: str
    layers: int
    dtype: torch.dtype
    is_unusual: bool
    adapter: str | None
    clip: float
    has_groups: bool
    spare: float


class MismatchError(Exception):
    pass


class PlantedError(Exception):
    pass


def play(seed: int) -> str | None:
    """None if the two agree. Otherwise the program, up to its first difference."""
    draw = random.Random(seed)
    setup = _draw_setup(draw)
    known = [name for name in _OPERATIONS if setup.adapter or "adapter" not in name]
    if setup.family == "list":
        known = [name for name in known if name not in ("generate", "save_pretrained")]
    weights = [6 if name == "step" else 1 for name in known]
    names = ["step", *draw.choices(known, weights, k=draw.randint(3, 7)), "step", "close"]
    played = []
    on_the_host = mock.patch.object(torch.cuda, "is_available", return_value=False)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), on_the_host:
        warnings.simplefilter("ignore")
        pair = _Pair(setup, draw, Path(folder))
        try:
            pair.start()
            for name in names:
                played.append(name)
                getattr(pair, name)()
        except MismatchError as error:
            return f"seed {seed}: {setup}: {', '.join(played)}: {error}"
        except Exception:
            return f"seed {seed}: {setup}: {', '.join(played)}: {traceback.format_exc()}"
        finally:
            for engine in pair.engines:
                engine.close()
    return None


def _draw_setup(draw):
    family = draw.choice(models.FAMILIES)
    # In 16 bits a rounding may send a token to another expert, and then nothing compares.
    dtype = draw.choice([torch.float32, torch.float32 if family == "mixtral" else torch.bfloat16])
    adapter = None if family == "list" else draw.choice([None, None, "lora", "lora and head"])
    return Setup(
        family,
        layers=draw.choice([16, 17]),
        dtype=dtype,
        is_unusual=draw.random() < 0.6,
        adapter=adapter,
        clip=draw.choice([0.0, 0.5]),
        has_groups=draw.random() < 0.4,
        spare=draw.choice([1.0, 1.0, 2.0]),
    )


_OPERATIONS = (
    *("step", "evaluate", "generate", "state_dict", "edit", "load_state_dict", "switch_parts"),
    *("skip_block", "freeze", "second_engine", "resume", "go_back", "save_pretrained", "error"),
    *("disable_adapter", "merge_adapter", "unload_adapter"),
)


class _Pair:
    """The same model twice. `theirs` is under plain PyTorch, and `ours` under Mobius."""

    def __init__(self, setup, draw, folder):
        self.setup, self.draw, self.folder = setup, draw, folder
        self.is_exact = setup.dtype == torch.float32
        self.engines, self.saves, self.kept, self.updated = [], 0, None, set()

    def start(self):
        self.theirs, self.ours = self.build(), self.build()
        self.first = copy.deepcopy(self.theirs.state_dict())
        self.new_engines()

    def build(self, seed=0):
        setup = self.setup
        model = models.build(setup.family, setup.layers, setup.dtype, seed, setup.is_unusual)
        return models.with_lora(model, "head" in setup.adapter) if setup.adapter else model

    @property
    def both(self):
        return self.theirs, self.ours

    def options(self, model):
        options = {"clip": self.setup.clip, "weight_decay": 0.5}
        if self.setup.has_groups:
            trained = [p for p in model.parameters() if p.requires_grad]
            options["param_groups"] = [
                {"params": trained[::3], "weight_decay": 0.0, "lr_scale": 2.0},
                {"params": trained[1::3] + trained[2::3]},
            ]
        return options

    def new_engines(self):
        setup = self.setup
        self.plain = models.Plain(self.theirs, **self.options(self.theirs))
        options = self.options(self.ours) | {"dtype": setup.dtype}
        example = models.example(setup.family)
        self.mobius = models.streaming(self.ours, example, setup.spare, **options)
        self.engines.append(self.mobius)
        if self.mobius._trainer.layout.plan.resident >= setup.layers and setup.spare == 1:
            raise MismatchError("the plan streams no block")

    def batches(self):
        draw, found = self.draw, []
        for _ in range(draw.choices([1, 2, 3, 9], [10, 10, 10, 1])[0]):
            length = draw.randint(6, models.LONGEST)
            labelled = draw.choice([0, 1, 2, length, length])
            has_image = draw.random() < 0.4
            found.append(
                models.batch(self.setup.family, draw.getrandbits(20), length, labelled, has_image)
            )
        return found

    def compare(self, what, expected, got):
        tolerance = 1e-4 if self.is_exact else 0.08
        expected, got = expected.detach().float(), got.detach().float()
        if not torch.equal(expected.isnan(), got.isnan()):
            raise MismatchError(f"{what} has other NaNs")
        difference = (expected - got).nan_to_num().norm()
        if difference > tolerance * expected.nan_to_num().norm() / (1 if got.dim() else 4):
            raise MismatchError(f"{what} is off by {difference:.3g}, of {expected.norm():.3g}")

    def compare_weights(self, expected, got):
        """Against how far each has moved, so that one which should stay must stay exactly."""
        if expected.keys() != got.keys():
            raise MismatchError(f"only one has {min(expected.keys() ^ got.keys())}")
        for name, theirs in expected.items():
            ours = got[name]
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                raise MismatchError(f"{name} is {ours.dtype} {ours.shape}, not {theirs.dtype}")
            moved = (theirs.float() - self.first.get(name, torch.zeros(())).float()).norm()
            size = theirs.float().norm()
            allowed = 2e-3 * moved + 1e-6 * (1 + size)
            if not self.is_exact:
                allowed = 0.25 * moved + 1e-3 + 2**-8 * size
            # In 16 bits a master may have moved though its weight has not.
            if not (moved or name in self.updated) or not theirs.is_floating_point():
                allowed = 0
            difference = (ours.float() - theirs.float()).norm()
            if not difference <= allowed:
                raise MismatchError(f"{name} is off by {difference:.3g}, and has moved {moved:.3g}")

    @contextlib.contextmanager
    def refused(self, kind, cause):
        """For the refusals that the manual states."""
        try:
            yield
        except kind as error:
            if cause not in str(error):
                raise
        else:
            raise MismatchError(f"there was no refusal with {cause!r}")

    def step(self):
        batches, lr = self.batches(), self.draw.choice([3e-3, 1e-2])
        self.compare("the loss", self.plain.step(batches, lr), self.mobius.step(batches, lr))
        self.updated |= self.plain.updated()

    def evaluate(self):
        batches = self.batches()
        if self.setup.family != "list" and self.draw.random() < 0.5:
            batches = [batch | {"labels": None} for batch in batches]
        for pair in zip(self.plain.evaluate(batches), self.mobius.evaluate(batches), strict=True):
            self.compare("the evaluation", *pair)

    def generate(self):
        """The tokens are given, since a rounding may change which is the likeliest."""
        prompt, logits = models.batch("llama", 0, 5)["input_ids"], []
        for model in self.both:
            output = model.eval().generate(
                input_ids=prompt,
                max_new_tokens=2,
                prefix_allowed_tokens_fn=lambda *_: [7],
                output_logits=True,
                return_dict_in_generate=True,
            )
            logits.append(torch.stack(output.logits))
            model.train()
        self.compare("the generation", *logits)

    def state_dict(self):
        """Some are kept, and must follow their models until the engine changes."""
        if self.kept and self.kept[0] is self.mobius:
            self.compare_weights(*self.kept[1:])
        states = [model.state_dict() for model in self.both]
        self.compare_weights(*states)
        names = dict(self.theirs.named_parameters())  # a buffer may be replaced
        kept = [{name: state[name] for name in names} for state in states]
        self.kept = [self.mobius, *kept] if self.draw.random() < 0.5 else None

    @torch.no_grad()
    def edit(self):
        """A checkpoint omits an adapter's base, so that is left alone."""
        names = [
            n
            for n, p in self.theirs.named_parameters()
            if p.requires_grad or not self.setup.adapter
        ]
        for name in self.draw.sample(names, 3):
            how = self.draw.randrange(4)
            for model in self.both:
                parameter = model.get_parameter(name)
                if how == 0:
                    parameter.mul_(0.5)
                elif how == 1:
                    parameter.data[::2] = 0
                elif how == 2:
                    parameter.data, self.kept = parameter.data.flip(0), None
                else:
                    torch.nn.init.constant_(parameter[0], 0.25)

    def load_state_dict(self):
        state = self.build(seed=0 if self.setup.adapter else self.draw.randrange(2)).state_dict()
        for model in self.both:
            model.load_state_dict(state)
        self.first = state

    def switch_parts(self):
        is_on, detaches = self.draw.random() < 0.3, self.draw.random() < 0.5
        for model in self.both:
            for module in model.modules():
                if isinstance(module, models.Optional):
                    module.is_on = is_on
            if self.setup.family == "list":
                model[7].detaches = detaches

    def skip_block(self):
        if self.setup.family in ("list", "gpt2"):
            return
        config = self.ours.config.get_text_config()
        config.num_hidden_layers -= 1
        with self.refused(ValueError, "the forward pass skips it"):
            self.mobius.step(self.batches(), 1e-2)
        config.num_hidden_layers += 1

    def freeze(self):
        names = [name for name, p in self.theirs.named_parameters() if p.requires_grad]
        # The last stay, so that the loss has a gradient.
        chosen = self.draw.choice([names[: len(names) // 2], names[-9:-5], names[1:-4:2]])
        for model in self.both:
            for name in chosen:
                model.get_parameter(name).requires_grad_(False)
        if chosen:
            with self.refused(ValueError, "has changed"):
                self.mobius.step(self.batches(), 1e-2)
        self.mobius.close()
        self.new_engines()

    def second_engine(self):
        if self.draw.random() < 0.5:
            self.mobius.close()
            self.new_engines()
            return
        earlier = self.plain, self.mobius
        self.new_engines()
        self.step()
        if self.draw.random() < 0.5:  # back to the first, with its own moments
            earlier, (self.plain, self.mobius) = (self.plain, self.mobius), earlier
            self.step()
        earlier[1].close()

    def save(self):
        self.saves += 1
        folder = self.folder / f"saves-{self.saves}"
        self.mobius.save(folder, self.saves)
        return folder, self.plain.state()

    def load(self, folder, state):
        self.plain.restore(state)
        if self.mobius.load(folder) != {"step": self.saves}:
            raise MismatchError("another step was loaded")

    def resume(self):
        saved = self.save()
        self.draw.choice([self.step, self.edit])()
        self.mobius.close()
        earlier = self.theirs
        self.theirs, self.ours = (self.build(seed=0 if self.setup.adapter else 1) for _ in range(2))
        for model in self.both:
            for old, new in zip(earlier.parameters(), model.parameters(), strict=True):
                new.requires_grad_(old.requires_grad)
        self.new_engines()
        self.load(*saved)

    def go_back(self):
        saved = self.save()
        self.draw.choice([self.step, self.edit])()
        self.load(*saved)

    def save_pretrained(self):
        self.theirs.save_pretrained(self.folder / "theirs")
        self.draw.choice([self.mobius, self.ours]).save_pretrained(self.folder / "ours")
        files = [next((self.folder / own).glob("*.safetensors")) for own in ("theirs", "ours")]
        first, self.first = self.first, {}  # the files have names of their own
        self.compare_weights(*map(load_file, files))
        self.first = first

    def error(self):
        """Mobius is as it was, or else goes on only from a checkpoint."""
        saved, in_backward = self.save(), self.draw.random() < 0.7

        def fail(_gradient):
            raise PlantedError

        def hook(_module, _arguments, output):
            if not in_backward:
                raise PlantedError
            if output.requires_grad:
                output.register_hook(fail)

        kinds = ("Tanh", "SiLUActivation", "NewGELUActivation")
        inside = [module for module in self.ours.modules() if type(module).__name__ in kinds]
        batches = self.batches()
        with self.draw.choice(inside).register_forward_hook(hook):
            try:
                self.mobius.step(batches, 1e-2)
            except PlantedError:
                pass
            else:  # no gradient has come that far
                self.plain.step(batches, 1e-2)
        try:
            self.mobius.evaluate(batches)
        except RuntimeError:
            if self.setup.clip or not in_backward:
                raise
            for attempt in (
                lambda: self.mobius.step(batches, 1e-2),
                lambda: self.mobius.save(self.folder / "torn", 0),
                self.ours.state_dict,
            ):
                with self.refused(RuntimeError, "may be partly changed"):
                    attempt()
            self.load(*saved)
        self.state_dict()

    def disable_adapter(self):
        if isinstance(self.ours, peft.PeftModel):
            with self.theirs.disable_adapter(), self.ours.disable_adapter():
                self.evaluate()
            self.follow_peft()

    def merge_adapter(self):
        """Undoing a merge rounds the base, which no checkpoint holds, so it is put back too."""
        if isinstance(self.ours, peft.PeftModel):
            states = [copy.deepcopy(model.state_dict()) for model in self.both]
            for model in self.both:
                model.merge_adapter()
            self.evaluate()
            for model, state in zip(self.both, states, strict=True):
                model.unmerge_adapter()
                model.load_state_dict(state)

    def follow_peft(self):
        """When PEFT enables an adapter again, it may unfreeze all of it."""
        trained = {p for p in self.theirs.parameters() if p.requires_grad}
        if trained != set(self.plain._masters):
            self.mobius.close()
            self.new_engines()

    def unload_adapter(self):
        if not isinstance(self.ours, peft.PeftModel) or "head" in self.setup.adapter:
            return
        is_closed_first = self.draw.random() < 0.5
        if is_closed_first:
            self.mobius.close()
        self.theirs, self.ours = (model.merge_and_unload().requires_grad_() for model in self.both)
        if not is_closed_first:
            with self.refused(ValueError, "added, removed or replaced"):
                self.mobius.step(self.batches(), 1e-2)
            self.mobius.close()
        self.setup = self.setup._replace(adapter=None)
        self.first = self.build().state_dict()
        self.new_engines()

    def close(self):
        self.mobius.close()
        self.state_dict()
