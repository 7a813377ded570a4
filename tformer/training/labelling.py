"""Decides whether an experiment trains a classifier, and finds its labels in the data."""

from tformer.config.experiment import Experiment, with_values
from tformer.config.objectives import objective_spec
from tformer.data.labels import LabelIndex, labels_in
from tformer.data.mixture import open_unfiltered, sources_of
from tformer.errors import ConfigError


def with_labels(experiment: Experiment) -> Experiment:
    """The experiment with the `model.labels` that it trains, or none if it is no classifier.

    Labels that the model has already, and so its head, are kept if they cover the training data.
    A task of the user's own is left alone, unless it names this objective.
    """
    model, named = experiment.model, experiment.train.objective
    if experiment.task and not named:
        return with_values(experiment, {"model.labels": ()} if experiment.train.init_from else {})
    named = named or ("classification" if any(x.label for x in experiment.data.mixed) else None)
    if not (objective := objective_spec(model, named)).labelled:
        return with_values(experiment, {"model.labels": ()})
    if model.multi_label and not experiment.train.init_from:
        raise ConfigError("model.multi_label cannot be trained: each text has one label")
    experiment = with_values(experiment, {"train.objective": objective.name})
    whole = with_values(experiment, {"data.max_rows": None})
    found = {
        part.corpus.name: labels_in(part.corpus)
        for part in open_unfiltered(whole, "train").values()
    }
    index = LabelIndex(model.labels)
    is_covered = all(label in index for labels in found.values() for label in labels)
    is_chosen = model.labels and "model.labels" in experiment.origin.overridden
    if not (is_covered or is_chosen):
        index = LabelIndex.of(label for labels in found.values() for label in labels)
        index.check_found(" and ".join(found))
    if len(index.labels) < 2:
        raise ConfigError("training needs at least two --model.labels")
    for split in ("valid", "test"):
        if any(getattr(source.data, split) for source in sources_of(experiment).values()):
            found |= {x.name: labels_in(x) for _, x in open_unfiltered(experiment, split).values()}
    for name, labels in found.items():
        index.numbers(labels, name)
    return with_values(experiment, {"model.labels": index.labels, "model.multi_label": False})
