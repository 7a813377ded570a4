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
    whole = with_values(experiment, {"data.max_rows": None, "model.labels": ()})
    found = {x.name: labels_in(x) for _, x in open_unfiltered(whole, "train").values()}
    index, spellings = LabelIndex(model.labels), [x for each in found.values() for x in each]
    is_chosen = model.labels and "model.labels" in experiment.origin.overridden
    if not is_chosen:  # What the model knows as a class is one, even if it looks like no label.
        own = LabelIndex.of(spellings, " and ".join(found), index)
        if not (model.labels and all(label in index for label in own.labels)):
            (index := own).check_found(" and ".join(found))
    if len(index.labels) < 2:
        raise ConfigError("training needs at least two --model.labels")
    experiment = with_values(experiment, {"model.labels": index.labels, "model.multi_label": False})
    whole = with_values(experiment, {"data.max_rows": None})
    for split in ("train", "valid", "test"):
        if any(getattr(source.data, split) for source in sources_of(experiment).values()):
            for _, corpus in open_unfiltered(whole, split).values():
                index.numbers(labels_in(corpus), corpus.name)
    return experiment
