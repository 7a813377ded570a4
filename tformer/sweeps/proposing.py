"""Adaptive search: Optuna's sampler and pruner over a sweep's folder.

The run folders are the only record. Each decision builds a study from them anew, so a search
resumes, and several workers share it, as any other sweep.
"""

import contextlib
import dataclasses
import logging
from typing import Any

from tformer.config.experiment import spec_named, specs
from tformer.config.ranking import Ranking
from tformer.config.record import given_values
from tformer.errors import ConfigError
from tformer.reports.summaries import Summary, comparability_key, fair_ranking, summary_of
from tformer.runs.folder import Metrics
from tformer.runs.resuming import changes
from tformer.runs.stages import write_setup
from tformer.sweeps.spaces import Adaptive, Range
from tformer.sweeps.trials import SweepFolder, Trial
from tformer.sweeps.worker import Pruned, Worker

try:
    import optuna
except ImportError:
    raise ConfigError("an adaptive search needs Optuna: pip install 'tformer[optuna]'") from None

_RANDOM_TRIALS = 5  # Until so many have finished, values are drawn at random and none is pruned.
_DRAWS = 200
_STATES = optuna.trial.TrialState
_log = logging.getLogger(__name__)


class Proposer:
    """Runs an adaptive search: proposes each trial from the results so far, and prunes bad ones.

    Its trials are all those in the folder that lie in its search space, whichever sweep ran them.
    """

    def __init__(self, search: Adaptive, folder: SweepFolder, ranking: Ranking) -> None:
        self._search, self._folder, self._ranking = search, folder, ranking
        self._space: dict[str, Any] = {}
        self._lists: dict[str, list] = {}
        for name, values in search.axes.items():
            clean = spec_named(name, specs(folder.experiment)).clean
            if isinstance(values, Range):
                values = Range(clean(values.low), clean(values.high), log=values.log)
                kinds = optuna.distributions
                kind: Any = kinds.IntDistribution if values.is_whole else kinds.FloatDistribution
                self._space[name] = kind(values.low, values.high, log=values.log)
            else:  # Optuna takes no tuples, so it chooses among the values' indices.
                self._lists[name] = list(dict.fromkeys(map(clean, values)))
                indices = range(len(self._lists[name]))
                self._space[name] = optuna.distributions.CategoricalDistribution(indices)
        optuna.logging.set_verbosity(optuna.logging.WARNING)

    def run(self, worker: Worker) -> list[Trial]:
        """Finishes begun trials and adds more up to the count. Returns other workers' trials."""
        while True:
            busy = worker.work([self._watched(trial) for trial in self.trials()])
            if not self._propose():
                return busy

    def trials(self) -> list[Trial]:
        """The trials in the folder that lie in the search space."""
        found: list[Trial] = []
        for run in self._folder.existing():
            if self._point(values := given_values(run.record())):
                with contextlib.suppress(ConfigError):  # Its values fit only another experiment.
                    trial = self._folder.trial(len(found), {x: values[x] for x in self._space})
                    if trial.name == run.path.name or not changes(run.record(), trial.experiment):
                        found.append(self._folder.adopting(trial, run))
        return found

    def _point(self, values: dict[str, Any]) -> dict[str, Any] | None:
        """Optuna's parameters for these values, if they lie in the space."""
        point = {}
        for name, axis in self._space.items():
            value, listed = values.get(name), self._lists.get(name)
            if listed and value in listed:
                point[name] = listed.index(value)
            elif not listed and value is not None and axis.low <= value <= axis.high:
                point[name] = value
            else:
                return None
        return point

    def _propose(self) -> bool:
        """Sets up a new trial's folder. False if there are enough, or no new point is left."""
        with self._folder.in_turn():
            trials = self.trials()
            if len(trials) >= self._search.count:
                return False
            runs = [summary_of(each.run) for each in trials]
            self._check_comparable(runs)
            study, refusal = self._study(trials, fair_ranking(self._ranking, runs)), None
            known = [self._point(each.values) for each in trials]
            for draw in range(_DRAWS):
                seed = hash((self._search.seed, len(trials), draw)) % 2**32
                study.sampler = optuna.samplers.TPESampler(
                    seed=seed,
                    # After five draws that were tried before or refused, draw at random.
                    n_startup_trials=_RANDOM_TRIALS if draw < 5 else self._search.count,
                    constant_liar=True,
                )
                study.tell(asked := study.ask(self._space), state=_STATES.FAIL)
                try:
                    trial = self._folder.trial(len(trials), self._values(asked.params, draw))
                    if self._point(trial.values) in known:
                        continue
                    trial.check()
                except ConfigError as error:  # Such as heads that do not divide the width.
                    refusal = error
                    continue
                with trial.run.locked():
                    write_setup(trial.run, trial.experiment, None)
                return True
        if refusal and not trials:
            raise refusal
        _log.warning(
            "the search ends at %d of %d trials: %d more draws were all tried before or refused",
            *(len(trials), self._search.count, _DRAWS),
        )
        return False

    def _values(self, point: dict[str, Any], draw: int) -> dict[str, Any]:
        """The fields' values at one of Optuna's points. Later draws are rounded to more digits.

        That finds a new value in a range where the first draws had all been tried.
        """

        def value(name: str, x: Any) -> Any:
            axis: Any = self._space[name]
            if name in self._lists:
                return self._lists[name][x]
            return Range(axis.low, axis.high).rounded(x, 3 + draw // 20)

        return {name: value(name, x) for name, x in point.items()}

    def _check_comparable(self, runs: list[Summary]) -> None:
        ranking = fair_ranking(self._ranking, runs)
        if len({comparability_key(ranking, run) for run in runs if run.results}) > 1:
            raise ConfigError(
                f"the trials were scored on different text, or in different tokens, so their "
                f"{ranking.name} cannot guide a search: vary neither, or use --search=random"
            )

    def _study(self, trials: list[Trial], ranking: Ranking) -> optuna.Study:
        study = optuna.create_study(direction="minimize")
        study.add_trials(self._frozen(trial, ranking) for trial in trials)
        return study

    def _frozen(self, trial: Trial, ranking: Ranking) -> optuna.trial.FrozenTrial:
        """A trial as Optuna records it.

        A failed trial counts as pruned before its first validation, which is the worst outcome.
        """
        state, value, curve = trial.state(), None, {}
        if state == "finished":
            ranking.check_among(valid := trial.run.results()["valid"])
            value = ranking.cost(valid)
        if state != "failed":
            rows = [row for row in trial.run.metrics() if row["split"] == "valid"]
            curve = {row["step"]: ranking.cost(row, or_sampled=True) for row in rows}
        unscored = _STATES.RUNNING if state == "to do" else _STATES.PRUNED
        return optuna.trial.create_trial(
            state=unscored if value is None else _STATES.COMPLETE,
            value=value,
            params=self._point(trial.values),
            distributions=self._space,
            intermediate_values={step: x for step, x in curve.items() if x is not None},
        )

    def _watched(self, trial: Trial) -> Trial:
        """The trial with a callback that asks the pruner at each validation but the last."""
        callback = trial.experiment.on_metrics

        def watch(row: Metrics) -> None:
            if callback:
                callback(dict(row))
            early = not row.get("final") and row["split"] == "valid"
            if early and row["step"] < trial.run.record()["train"]["steps"]:
                pruner = optuna.pruners.MedianPruner(n_startup_trials=_RANDOM_TRIALS)
                trials = self.trials()
                ranking = fair_ranking(self._ranking, [summary_of(each.run) for each in trials])
                if pruner.prune(self._study(trials, ranking), self._frozen(trial, ranking)):
                    raise Pruned(f"behind the median of finished trials at step {row['step']}")

        watched = dataclasses.replace(trial.given, on_metrics=watch)
        return dataclasses.replace(trial, given=watched)
