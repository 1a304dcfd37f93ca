"""A model's architecture and sizes: the `model.` settings."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict

from shardbench.settings.declaration import setting
from shardbench.settings.values import Count, Switch, unset


class BlockTrace(BaseModel, frozen=True):
    """The average block's forward pass, as models/activations.py finds it."""

    compiled_values: int
    """What a compiled block keeps for the backward pass, for each token."""
    eager_values: int
    """The same without a compiler."""
    eager_wide_values: int
    """Those of them that are in fp32 even if the weights are in 16 bits."""
    scores: int
    """For each token, of the attention whose kernel can be chosen. Any other is counted above."""
    eager_attention_values: int
    """What the family's own code for that attention keeps, beyond what a fused kernel does."""
    eager_attention_wide_values: int
    widest_values: int
    """For each token, the largest input of a matmul."""
    operators: int
    modules: int
    dear_values: int = 0
    """For each token, its input and the outputs of its matmuls and its attention."""
    mask_values: int = 0
    """What a fused kernel keeps in addition if a sliding window makes transformers pass a mask."""
    windowed_flops: int = 0
    """For each token, the model FLOPs of such attention."""
    masked_flops: int = 0
    """Those that it runs, since with a mask the kernel skips no pair of tokens."""
    compiled_spared_values: int = 0
    """Of `compiled_values`, those that fused experts make again or do without."""
    eager_spared_values: int = 0
    routed_share: float = 1.0
    """Of a layer's stacked experts, those that a token goes through."""


class HfModel(BaseModel, frozen=True):
    """A model that transformers builds, or a person's own function. Its modules are counted."""

    source: str
    config: Path
    """Its config.json, or the file that has `function`."""
    weights: Path | None
    """The folder of the pretrained weights, or None to start from random ones."""
    digest: str
    parameters: int
    body_parameters: int
    """All parameters but those that only the head has."""
    largest_parameter: int
    head_width: int
    family: str
    can_recompute: bool
    function: str | None = None
    revision: str | None = None
    """The hub's commit that its files are from."""
    is_preset: bool = False
    block_parameters: int = 0
    """Of the largest block."""
    block_flops: int | None = None
    """Of one token's forward pass through all blocks, at the run's `seq_len`."""
    other_flops: int | None = None
    """The same outside the blocks, without the head."""
    why_no_flops: str | None = None
    notes: tuple[str, ...] = ()
    has_encoder: bool = False
    """As T5 has. Such a model is only for the jobs that time its checkpoints."""
    linear_widths: tuple[tuple[str, int], ...] = ()
    """For each name of the blocks' linear layers: the inputs and outputs of all that have it."""
    expert_matrices: tuple[tuple[str, int, int], ...] = ()
    """The same for stacked experts, which each count, and then their parameters."""
    attention_flops: int = 0
    """The part of `block_flops` in which no weight takes part."""
    has_dropout: bool = False
    dropout: float = 0.0
    """The run's. transformers reads it from the configuration, as it builds the model."""
    tensor_parts: int = 0
    """What `tensor_parallel` must divide. 0 without a plan."""
    tensor_styles: tuple[str, ...] = ()
    """Those in its plan."""
    why_no_tensor_plan: str | None = None
    split_parameters: int = 0
    """Of the blocks' matrices, those that tensor parallelism splits."""
    unsplit_parameters: int = 0
    """The others, such as stacked experts."""
    stacks: tuple[tuple[int, int], ...] = ()
    """For each length of a stack of matrices, such as a layer's experts: their parameters."""
    stack_rows: int = 1
    """The largest number that divides the rows of all their matrices."""
    experts: int = 0
    """What `expert_parallel` must divide. 0 if it has none that can be split."""
    why_no_expert_parallel: str | None = None
    expert_parameters: int = 0
    expert_layers: int = 0
    routed_values: int = 0
    """For each token, the inputs of all the experts that it goes to in all blocks."""
    linear_parameters: int = 0
    """Of the blocks' plain linear layers."""
    linear_multiple: int = 0
    """The largest number that divides all their widths."""
    gathered_width: int = 0
    """Without a plan: the inputs and outputs of all the layers that are split nonetheless."""
    is_balanced: bool = False
    """Whether its configuration switches on the routers' balancing loss."""
    why_not_its_loss: str | None = None
    """If its configuration asks for a term of the loss that we cannot add."""
    takes_shifted_labels: bool = False
    """Whether its loss is transformers' causal one, and heeds `shift_labels` and a given count."""
    keeps_padding: bool = False
    """Whether its layers are of a kind that cannot run on a flat row. A run's trial decides."""
    gets_kernels: bool = False
    """Whether its attention or its recurrent layers may run kernels that save less than traced."""
    is_recurrent: bool = False
    """Whether it has state-space, linear-attention or convolutional layers."""
    key_heads: int = 0
    head_size: int = 0
    """Both of its attention. 0 if its configuration does not name them."""
    trace: BlockTrace | None = None
    is_eager: bool = False
    """Whether transformers gives it its own attention code, and no fused kernel."""


class Shape(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    arch: str = setting("gpt2", "{names}", default_text="gpt2, or bert for mlm")
    layers: Count = setting(2, "the number of transformer blocks")
    hidden: Count = setting(128, "the hidden size")
    heads: Count = setting(4, "attention heads")
    vocab: Count = setting(
        256, "at least the tokenizer's size; 32,768 for `words`", default_text="the tokenizer's"
    )
    positions: Count = setting(
        64,
        "gpt2's or bert's number of position embeddings; a preset's grows to `seq_len`",
        default_text="`seq_len`",
    )
    tied: Switch = setting(
        True, "ties the output layer to the token embeddings", default_text="for gpt2 and bert"
    )
    mlp: Annotated[Count | None, unset("auto")] = setting(
        None,
        "the MLP's width: four times `hidden`, or for llama 8/3 of `hidden` rounded up to 256; "
        "null in a table if usual",
        default_text="usual",
    )
    kv_heads: Annotated[Count | None, unset("auto")] = setting(
        None,
        "llama's key and value heads; null in a table if equal to `heads`",
        default_text="`heads`",
    )
    hf: HfModel | None = None

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * (self.kv_heads or self.heads)
