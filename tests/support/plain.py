"""The reference: one process, the whole batch at once, and nothing but PyTorch's own parts."""

from pathlib import Path

import torch

from shardbench.data import cache
from shardbench.data.samples import Samples
from shardbench.experiment.schedules import learning_rate
from shardbench.models import factory
from shardbench.records.layout import tokens_file


def model(settings, device="cpu"):
    built = factory.build(settings.model).to(device)
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            parameter.copy_(factory.initial_weight(settings, built, name, torch.device(device)))
    return built


def losses(run, device="cpu"):
    settings = run.settings
    network = model(settings, device)
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[settings.optimizer]
    optimizer = kind(network.parameters(), lr=settings.lr)
    tokens = cache.load(tokens_file(Path("results"), run.corpus.key), settings.seq_len)
    samples = Samples(tokens, settings.seq_len, settings.seed)
    found = []
    for step in range(settings.steps):
        optimizer.param_groups[0]["lr"] = learning_rate(settings, step)
        batch = samples.take(step * settings.global_batch, settings.global_batch)
        loss = network(*(torch.tensor(part, device=device) for part in batch))
        loss.backward()
        if settings.clip:
            torch.nn.utils.clip_grad_norm_(network.parameters(), settings.clip)
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found
