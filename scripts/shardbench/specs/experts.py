"""What expert parallelism changes in a rank's weights and traffic, under any engine."""

from shardbench.settings.common import Settings
from shardbench.settings.layout import Layout
from shardbench.specs import costs
from shardbench.specs.architectures import model_label


def why_they_do_not_divide(layout: Layout, settings: Settings) -> str | None:
    model, label = settings.model.hf, model_label(settings.model)
    if layout.expert == 1:
        return None
    if not model or not model.experts:
        cause = model and model.why_no_expert_parallel
        return f"expert_parallel cannot split {label}: {cause or 'it has no experts'}"
    if model.experts % layout.expert:
        experts = f"the {model.experts} experts of {label}"
        return f"expert_parallel {layout.expert} does not divide {experts}"
    return None


def parameters(settings: Settings) -> int:
    """Those that expert parallelism gives to only one rank of each group. 0 without it."""
    model = settings.model.hf
    return model.expert_parameters if model and settings.expert_parallel > 1 else 0


def own_share(settings: Settings, of: float) -> float:
    """Of so many parameters, among which are all experts, the share that a rank computes with."""
    return 1 - parameters(settings) * (1 - 1 / settings.expert_parallel) / max(1, of)


def own_share_of_a_block(settings: Settings) -> float:
    """Of the largest, which has experts."""
    model = settings.model.hf
    layers = model.expert_layers if model else 0
    return own_share(settings, layers * costs.block_parameters(settings.model))


def routed_values(settings: Settings) -> float:
    """For a token in the average block: the values that go to its experts, and as many return."""
    model = settings.model.hf
    return model.routed_values / settings.model.layers if model and parameters(settings) else 0
