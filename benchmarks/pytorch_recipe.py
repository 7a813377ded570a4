"""Trains the peer by an experiment's recipe, on batches of like lengths as fairseq does."""

import itertools
import random
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.pytorch_model import DEVICE, PADDING, Peer
from tformer.config.experiment import Experiment
from tformer.data.batches import Encoded

_PART_TOKENS = 4096  # A larger batch is accumulated from parts, as in the published recipe.


def validation_losses(
    experiment: Experiment,
    rates: Sequence[float],
    train: list[Encoded],
    valid: list[Encoded],
    times: Sequence[float],
) -> list[tuple[float, int, float]]:
    """The time, the step and the summed loss, after the first step past each of `times`."""
    torch.manual_seed(experiment.train.seed)
    optimizer, shuffler = experiment.optimizer, random.Random(experiment.train.seed)
    model = Peer(experiment.model, max(len(ids) for x in train + valid for ids in x[:3]))
    betas = optimizer.beta1, optimizer.beta2
    adam = torch.optim.Adam(model.parameters(), 0.0, betas, optimizer.epsilon, fused=True)
    parts, held_out = _batches(train), _batches(valid)
    epochs = (part for _ in itertools.count() for part in shuffler.sample(parts, len(parts)))
    found: list[tuple[float, int, float]] = []
    for step, rate in enumerate(rates, 1):
        batch = list(itertools.islice(epochs, experiment.train.batch_tokens // _PART_TOKENS))
        tokens = sum(int((targets != PADDING).sum()) for *_, targets in batch)
        for part in batch:
            (model(*part, experiment.train.label_smoothing, True) / tokens).backward()
        adam.param_groups[0]["lr"] = rate
        adam.step()
        adam.zero_grad()
        if time.time() >= times[len(found)]:
            with torch.no_grad():
                loss = sum(model.eval()(*part, 0.0, True).item() for part in held_out)
            model.train()
            found.append((time.time(), step, loss))
            if len(found) == len(times):
                break
    return found


def _lengths(example: Encoded) -> tuple[int, int, int]:
    """The longer side first, which leaves the least padding on both."""
    source, target = len(example.source), len(example.tokens)
    return max(source, target), target, source


def _batches(examples: list[Encoded]) -> list[tuple[Tensor, ...]]:
    """Sources, tokens and targets."""
    groups: list[list[Encoded]] = [[]]
    for example in sorted(examples, key=_lengths):
        if (len(groups[-1]) + 1) * _lengths(example)[0] > _PART_TOKENS:
            groups.append([])
        groups[-1].append(example)

    def padded(group: list[Encoded], name: str) -> Tensor:
        rows = [torch.tensor(getattr(each, name)) for each in group]
        return torch.nn.utils.rnn.pad_sequence(rows, True, PADDING).to(DEVICE)

    names = "source", "tokens", "targets"
    return [tuple(padded(group, name) for name in names) for group in groups]
