"""Stacked experts of each kind that transformers' interface has, and what a pass gives."""

import copy

import torch
import transformers
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from shardbench.training.tuning.experts import fusing

KINDS = {
    "qwen3_moe": Qwen3MoeExperts,
    "gpt_oss": GptOssExperts,  # transposed and interleaved, with biases
    "nemotron_h": NemotronHExperts,  # without a gate
}


def pair(family, width, inner, count, kind=None):
    """The family's own loop over its experts, and a fused copy."""
    config = transformers.AutoConfig.for_model(family, experts_implementation="eager")
    config.hidden_size, config.intermediate_size, config.moe_intermediate_size = width, inner, inner
    config.num_experts = config.num_local_experts = config.n_routed_experts = count
    own = (kind or KINDS[family])(config)
    torch.manual_seed(0)
    for parameter in own.parameters():
        parameter.data.normal_(0, width**-0.5)
    fusing.fuse(fused := copy.deepcopy(own))
    assert "forward" in vars(fused)
    return own, fused


def batch(tokens, width, among, k):
    """Hidden states, and k choices for each among the first experts, with their weights."""
    generator = torch.Generator().manual_seed(tokens)
    weights, chosen = torch.rand(tokens, among, generator=generator).topk(k)
    return torch.randn(tokens, width, generator=generator), chosen, weights


def outcome(module, inputs, forward=None):
    """The output and every gradient, on the CPU in fp32."""
    like = next(module.parameters())
    hidden, weights = (own.to(like).detach().requires_grad_() for own in inputs[::2])
    output = (forward or module)(hidden, inputs[1].to(like.device), weights)
    leaves = [hidden, weights, *module.parameters()]
    gradients = torch.autograd.grad(output.float().sin().sum(), leaves)
    return [own.detach().float().cpu() for own in (output, *gradients)]


def errors(found, expected):
    """Each relative to its tensor's norm."""
    pairs = zip(found, expected, strict=True)
    return [((ours - theirs).norm() / (theirs.norm() + 1e-6)).item() for ours, theirs in pairs]
