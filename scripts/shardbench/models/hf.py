"""Any causal LM of transformers, or T5, run by transformers' own code, never by the hub's."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardbench.data.sampling import Task
from shardbench.models.network import Inputs, WrappingNetwork
from shardbench.settings.shapes import HfModel, Shape
from shardbench.specs.architectures.interface import CLASSES
from shardbench.system.errors import RunError
from shardbench.system.files import digest_value
from shardbench.training.contract import structure
from shardbench.training.contract.balancing import Balancing
from shardbench.training.internals import private_transformers
from shardbench.training.tuning.causal_loss import only_the_loss
from shardbench.training.tuning.deferred_logits import DeferredLogits
from shardbench.training.tuning.experts import stack

_DROPOUT = re.compile(r"dropout|pdrop$")
_OTHER_NOISE = re.compile(r"jitter|layer_?drop$|drop_(path_)?rate$")
_EXTRA_OUTPUTS = ("output_router_logits", "output_attentions", "output_hidden_states")


def configuration(file: Path, dropout: float = 0.0) -> Any:
    """Turns off noise and extra outputs, so that the loss is the same on any number of ranks.

    Each of the family's rates of dropout becomes `dropout`.
    """
    kind = json.loads(file.read_bytes()).get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} has no model_type {kind!r}")
    config = transformers.CONFIG_MAPPING[kind].from_pretrained(file)
    for section in _sections(config):
        for name, value in section.to_dict().items():
            if (kind, name) == ("phimoe", "router_jitter_noise"):
                continue  # also a threshold of its routing. `HfNetwork` stops the noise
            if _DROPOUT.search(name) and _is_a_rate(value):
                setattr(section, name, dropout or type(value)())  # some insist on an integer 0
            elif _OTHER_NOISE.search(name) and type(value) is float:
                setattr(section, name, 0.0)
            elif name in _EXTRA_OUTPUTS and value:
                setattr(section, name, False)
    return config


def _is_a_rate(value: object) -> bool:
    return type(value) is float or (type(value) is int and value == 0)


def asks_for_router_logits(file: Path) -> bool:
    """`configuration` turns them off."""
    asked = json.loads(file.read_bytes())
    return any(part.get("output_router_logits") for part in (asked, asked.get("text_config") or {}))


def has_eager_attention(config: Any, blocks: Iterable[nn.Module]) -> bool:
    has_any = any("Attention" in type(m).__name__ for block in blocks for m in block.modules())
    return has_any and private_transformers.attention_implementation(config) == "eager"


def has_odd_experts(model: nn.Module) -> bool:
    """Whether transformers' grouped matmul refuses their widths. The tuned one pads them."""
    for experts in stack.experts_in(model).values():
        for weight in experts.parameters(recurse=False):
            if any(side % 8 for side in structure.shape_in_passes(weight)[1:]):
                return True
    return False


def has_dropout(config: Any) -> bool:
    entries = config.get_text_config().to_dict()
    return any(_DROPOUT.search(name) and _is_a_rate(value) for name, value in entries.items())


def _sections(config: Any) -> Iterator[Any]:
    """The configuration and all that are nested in it, such as its `text_config`."""
    yield config
    for name in config.sub_configs:
        section = getattr(config, name, None)
        if isinstance(section, transformers.PreTrainedConfig):
            yield from _sections(section)


def notes_on(file: Path) -> list[str]:
    """Where what runs is not what the file asks for, beyond what holds for every model."""
    asked = json.loads(file.read_bytes())
    notes = []
    if "auto_map" in asked:
        notes.append(
            "the code that comes with it (auto_map) is not run. What is measured is transformers' "
            f"own {asked['model_type']}"
        )
    if asked.get("quantization_config"):
        notes.append("its quantization_config is ignored: the weights have the run's precision")
    return notes


def needs_encoder(config: Any) -> bool:
    """Whether the family, as T5, has an encoder and a decoder, and no causal LM."""
    has_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_seq2seq = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return is_seq2seq and config.is_encoder_decoder and not has_causal_lm


def _auto_class(config: Any) -> Any:
    if needs_encoder(config):
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def unfilled(file: Path, dropout: float = 0.0, **options: Any) -> Any:
    """The model in fp32, with its weights tied but not initialised."""
    from transformers.initialization import no_init_weights

    config = configuration(file, dropout)
    with no_init_weights():
        model = _auto_class(config).from_config(
            config, dtype=torch.float32, trust_remote_code=False, **options
        )
    model.tie_weights()
    return model


class HfNetwork(WrappingNetwork):
    def __init__(self, hf_model: HfModel, classifies: bool) -> None:
        super().__init__(unfilled(hf_model.config, hf_model.dropout))
        self._classifies, self._has_encoder = classifies, hf_model.has_encoder
        if classifies:
            self.inner.set_output_embeddings(nn.Identity())
            self.head.logits = nn.Linear(hf_model.head_width, CLASSES, bias=False)
        if has_odd_experts(self.inner):
            self.inner.set_experts_implementation("eager")
        for module in self.inner.modules():
            if type(module).__name__ == "PhimoeTopKRouter":  # in training it draws its experts
                module.train = partial(lambda router, _mode=True: router, module.eval())
        self._options = {"use_cache": False, "return_dict": True}
        if hf_model.is_balanced and not hf_model.why_not_its_loss:
            # We add the loss ourselves, which leaves out padding and works across stages.
            self._options["output_router_logits"] = False
            self.inner.config.get_text_config().output_router_logits = True  # to be saved with
            self.balancing = Balancing(self.inner)

    def recompute_blocks(self, options: dict[str, Any]) -> None:
        self.inner.gradient_checkpointing_enable(options)

    def use_attention(self, eager: bool) -> None:
        wanted = "eager" if eager else "sdpa"
        if eager:
            self.inner.set_attn_implementation(wanted)
        # transformers has chosen sdpa by itself if the family has it.
        if private_transformers.attention_implementation(self.inner.config) != wanted:
            family = self.inner.config.model_type
            raise RunError("unsupported", f"transformers' {family} cannot use {wanted} attention")

    @property
    def has_eager_attention(self) -> bool:
        return has_eager_attention(self.inner.config, self.blocks)

    def vocabulary(self) -> tuple[nn.Module, nn.Module] | None:
        logits = self.head.logits if self._classifies else self.inner.get_output_embeddings()
        return self.inner.get_input_embeddings(), logits

    def outputs(self, inputs: Inputs) -> Tensor:
        input_ids = inputs.input_ids
        arguments = inputs.given
        if self._has_encoder:
            # The encoder sees all that it is given, so it gets nothing that is to be predicted.
            half = input_ids.shape[1] // 2
            arguments = {"input_ids": input_ids[:, :half], "decoder_input_ids": input_ids[:, half:]}
        model = self.inner.base_model if self._classifies else self.inner
        output = model(**arguments, **self._options)
        result: Tensor = output.last_hidden_state if self._classifies else output.logits
        return result

    def loss_or_scores(self, inputs: Inputs, labels: Tensor, positions: Tensor | None) -> Tensor:
        if not (self.makes_own_loss and self.training):
            return super().loss_or_scores(inputs, labels, positions)
        with only_the_loss():
            output = self.inner(**inputs.given, **loss_arguments(labels), **self._options)
        logits = output.logits
        self.has_fused_its_head = isinstance(logits, DeferredLogits) and logits.recipe.use.was_fused
        loss: Tensor = output.loss
        return loss


def loss_arguments(labels: Tensor) -> dict[str, Any]:
    """For the summed loss of labels that are already what each position predicts."""
    return {"labels": labels, "shift_labels": labels, "num_items_in_batch": 1}


def build(shape: Shape, task: Task) -> HfNetwork:
    assert shape.hf is not None
    return HfNetwork(shape.hf, classifies=task == "qqp")


class HfStartingValues:
    """The pretrained parameters and buffers, or transformers' own initialisation of them.

    That is drawn for one block at a time, from the seed and the block's name alone.
    """

    def __init__(self, hf_model: HfModel, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._device = device
        self._drawn: nn.Module | None = None
        self._is_pretrained = bool(hf_model.weights)
        if self._is_pretrained:
            self._model = _pretrained(hf_model)
        else:
            with torch.device("meta"):
                self._model = unfilled(hf_model.config)
        self._blocks = set(structure.find_blocks(self._model))

    def get(self, name: str) -> Tensor:
        path, _, leaf = name.rpartition(".")
        owner = self._model.get_submodule(path)
        if getattr(owner, leaf).is_meta:
            self._draw(path)
        value: Tensor = getattr(owner, leaf).detach().to(self._device, copy=True)
        if value.isnan().any():
            raise RunError("failed", f"transformers gives no starting value, or NaN, for {name}")
        return value

    def forget(self, name: str) -> None:
        """transformers maps most pretrained weights from their files, but copies those that it
        converts, such as experts."""
        if self._is_pretrained:
            self._model.get_parameter(name).data = torch.empty(0)

    @torch.no_grad()
    def _draw(self, path: str) -> None:
        """Initialises the module at `path`, with the rest of its block if it is in one."""
        path = self._enclosing_block(path) or path
        if self._drawn is not None:
            self._drawn.to_empty(device="meta")  # only one is in memory at a time
        unit = self._model.get_submodule(path).to_empty(device=self._device)
        self._drawn = unit
        # NaN marks what no initialiser writes, so that `get` can refuse it.
        for tensor in (*unit.parameters(), *unit.buffers()):
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.manual_seed(int(digest_value([self._seed, path]), 16))
            unit.apply(_reset_parameters)
            private_transformers.initialise_weights(self._model, unit)

    def _enclosing_block(self, path: str) -> str | None:
        """The path of the block that the module at `path` lies inside."""
        parts = path.split(".")
        for count in range(1, len(parts)):
            ancestor = ".".join(parts[:count])
            if self._model.get_submodule(ancestor) in self._blocks:
                return ancestor
        return None


def _reset_parameters(module: Any) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


def _pretrained(hf_model: HfModel) -> Any:
    transformers.utils.logging.disable_progress_bar()
    assert hf_model.weights is not None
    config = configuration(hf_model.config)
    model, report = _auto_class(config).from_pretrained(
        hf_model.weights,
        config=config,
        dtype="auto",
        output_loading_info=True,
        trust_remote_code=False,
    )
    missing = sorted(report["missing_keys"])
    if missing:  # transformers would draw them at random
        examples = ", ".join(missing[:3])
        raise RunError("failed", f"the weights of hf:{hf_model.source} lack {examples}")
    return model
