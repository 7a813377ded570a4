"""What a field means to a resume, a sweep, a report and the readers. Each declares its own."""

import enum


class Role(enum.Flag):
    """A field with none of these decides what a run is, and stays as the run began."""

    NONE = 0
    RESUMABLE = enum.auto()  # A resume may change it, and that needs no record.
    TRAINING = enum.auto()  # A resume may change it. That changes what is trained: a new stage.
    SCORING = enum.auto()  # The same, but only the results change.
    BUDGET = enum.auto()  # It says how long the run is. A new stage, and outside the step.
    ARITHMETIC = enum.auto()  # It changes the rounding, so a finished run cannot take another.
    BOOKKEEPING = enum.auto()  # It changes no result, and so makes no other row in a report.
    INCIDENTAL = enum.auto()  # It makes another row only between runs that have the same seed.
    TRACED = enum.auto()  # The compiled step takes it as an argument, or does not depend on it.
    READING = enum.auto()  # With another value, the same files give other examples.
    SPLITTING = enum.auto()  # It decides which examples are in which split.
    LOCAL = enum.auto()  # A path, which may differ between the processes of a cluster.
    RECIPE = enum.auto()  # How weights are trained. A run that takes over weights chooses it anew.
    OF_WEIGHTS = enum.auto()  # It decides which arrays a checkpoint holds, so a branch keeps it.
    PER_BLOCK = enum.auto()  # `model.pattern` may override it.
    PER_SOURCE = enum.auto()  # `data.mixture` may override it.

    # To ask with. A field belongs to such a group if it has any of its roles.
    OF_TRAINING = TRAINING | BUDGET | ARITHMETIC
    BEGINS_STAGE = OF_TRAINING | SCORING
    FREE_ON_RESUME = RESUMABLE | BEGINS_STAGE | BOOKKEEPING
    FREE_IN_BRANCH = FREE_ON_RESUME | RECIPE
    OUTSIDE_STEP = TRACED | BUDGET | BOOKKEEPING
