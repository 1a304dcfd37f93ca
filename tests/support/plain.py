"""The reference: one process, the whole batch at once, and nothing but PyTorch's own parts."""

from pathlib import Path

import torch
import torch.nn.functional as F

from shardbench.data import cache
from shardbench.jobs.lr_schedules import learning_rate
from shardbench.models import factory
from shardbench.models.weights import Weights
from shardbench.records.layout import RunFolder, tokens_file


def model(settings, device="cpu"):
    built = factory.build(settings.model, settings.task).to(device)
    weights = Weights(settings, built, torch.device(device))
    with torch.no_grad():
        for parameter in built.parameters():
            parameter.copy_(weights.starting_value(parameter))
    weights.fill_buffers()
    factory.keep_records_apart(built)
    return built


def samples(run, corpus, one_per_sample=False):
    settings, path = run.settings, tokens_file(Path("results"), corpus.key)
    return cache.samples(
        corpus, path, settings.task, settings.seq_len, settings.seed, one_per_sample
    )


def tensors(arrays, device="cpu"):
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def evaluation(network, run):
    """The loss and the accuracy over all of `eval_data`."""
    held_out = samples(run, run.eval_corpus)
    scores = network.eval()(**tensors(held_out.in_order(range(held_out.per_epoch))))
    summed_loss, correct, labels, _ = scores.double().sum(0).tolist()
    return summed_loss / labels, correct / labels


def losses(run, device="cpu", **optimizer_options):
    return train(run, device, **optimizer_options)[0]


def train(run, device="cpu", **optimizer_options):
    """The losses, and the model after them."""
    settings = RunFolder.of(Path("results"), run.id).settings_in_steps(run)
    network = model(settings, device)
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[settings.optimizer]
    optimizer = kind(network.parameters(), lr=settings.lr, **optimizer_options)
    stream = samples(run, run.corpus)
    found = []
    for step in range(settings.steps):
        optimizer.param_groups[0]["lr"] = learning_rate(settings, step)
        batch = stream.take(step * settings.global_batch, settings.global_batch)
        labels = batch["labels"]
        if settings.model.hf and settings.model.hf.has_encoder:
            labels = labels[:, settings.seq_len // 2 :]
        loss = network(**tensors(batch, device)) / (labels != -100).sum()
        loss.backward()
        if settings.clip:
            torch.nn.utils.clip_grad_norm_(network.parameters(), settings.clip)
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found, network


def their_losses(model, run):
    """A plain loop, with nothing of ours but the samples."""
    settings, stream, losses = run.settings, samples(run, run.corpus), []
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr)
    for step in range(settings.steps):
        batch = stream.take(step * settings.global_batch, settings.global_batch)
        inputs, targets = tensors(batch).values()
        output = model(inputs)
        loss = F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
