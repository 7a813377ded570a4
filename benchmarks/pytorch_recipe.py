"""Trains the peer by an experiment's recipe, on batches of like lengths as fairseq does."""

import itertools
import random

import torch
from torch import Tensor

from benchmarks.pytorch_decoder import Decoder, Muon
from benchmarks.pytorch_model import DEVICE, PADDING, Peer
from tformer.config.experiment import Experiment
from tformer.config.schedules import learning_rate
from tformer.data.batches import Encoded

_PART_TOKENS = 4096  # A larger batch is accumulated from parts, as in the published recipe.


class Training:
    """A run on these examples. `setting` may name "bfloat16", and "compiled"."""

    def __init__(self, experiment: Experiment, train: list[Encoded], setting: str = "") -> None:
        torch.manual_seed(experiment.train.seed)
        config, optimizer = experiment.model, experiment.optimizer
        self.experiment, self.steps, self.narrow = experiment, 0, "bfloat16" in setting
        kind = Peer if config.is_encoder_decoder else Decoder
        self.model = kind(config, experiment.data.max_length)
        if "compiled" in setting:
            self.model.compile(dynamic=config.is_encoder_decoder)

        others, self.optimizers = [*self.model.parameters()], list[torch.optim.Optimizer]()
        if optimizer.name == "muon":
            matrices = [x for x in others if x.ndim == 2 and x is not self.model.table]
            others = [x for x in others if x.ndim != 2 or x is self.model.table]
            dtype = torch.bfloat16 if self.narrow else torch.float32
            self.optimizers.append(Muon(matrices, optimizer.weight_decay, dtype))
        betas = optimizer.beta1, optimizer.beta2
        self.optimizers.append(torch.optim.Adam(others, 0.0, betas, optimizer.epsilon, fused=True))

        size = min(experiment.train.batch_tokens, _PART_TOKENS)
        parts, shuffler = _batches(train, size), random.Random(experiment.train.seed)
        self._epochs = (x for _ in itertools.count() for x in shuffler.sample(parts, len(parts)))
        self._parts = experiment.train.batch_tokens // size

    def step(self) -> int:
        """One update. Returns how many targets it had."""
        experiment, self.steps = self.experiment, self.steps + 1
        batch = list(itertools.islice(self._epochs, self._parts))
        tokens = sum(int((targets != PADDING).sum()) for *_, targets in batch)
        for part in batch:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=self.narrow):
                loss = self.model(*part, experiment.train.label_smoothing, True) / tokens
            loss.backward()
        if clip := experiment.optimizer.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip, foreach=True)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate(experiment, self.steps)
            optimizer.step()
            optimizer.zero_grad()
        return tokens


def _lengths(example: Encoded) -> tuple[int, int, int]:
    """The longer side first, which leaves the least padding on both."""
    source, target = len(example.source), len(example.tokens)
    return max(source, target), target, source


def _batches(examples: list[Encoded], size: int) -> list[tuple[Tensor, ...]]:
    """Sources, tokens and targets."""
    groups: list[list[Encoded]] = [[]]
    for example in sorted(examples, key=_lengths):
        if (len(groups[-1]) + 1) * _lengths(example)[0] > size:
            groups.append([])
        groups[-1].append(example)

    def padded(group: list[Encoded], name: str) -> Tensor:
        rows = [torch.tensor(getattr(each, name), dtype=torch.long) for each in group]
        return torch.nn.utils.rnn.pad_sequence(rows, True, PADDING).to(DEVICE)

    names = "source", "tokens", "targets"
    return [tuple(padded(group, name) for name in names) for group in groups]
