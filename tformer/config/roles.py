"""Roles, by which a config field declares how resumes, sweeps, reports and readers treat it."""

import enum


class Role(enum.Flag):
    """A field's roles. A field with none defines the run, and cannot change once it has begun."""

    NONE = 0
    RESUMABLE = enum.auto()  # A resume may change it, and the change is not recorded.
    TRAINING = enum.auto()  # A resume may change it, which alters training and begins a stage.
    SCORING = enum.auto()  # A resume may change it, which begins a stage but alters only scores.
    BUDGET = enum.auto()  # It sets the run's length. A change begins a stage, with no recompile.
    ARITHMETIC = enum.auto()  # It changes the rounding, so it is fixed once a run has finished.
    BOOKKEEPING = enum.auto()  # It changes no result, so it never splits a report's row.
    INCIDENTAL = enum.auto()  # It splits a report's row only between runs with the same seed.
    TRACED = enum.auto()  # The compiled step takes it as an argument, or does not depend on it.
    READING = enum.auto()  # With another value, the same files give other examples.
    SPLITTING = enum.auto()  # It decides which examples are in which split.
    LOCAL = enum.auto()  # A path, which may differ between the processes of a cluster.
    RECIPE = enum.auto()  # It says how to train. A run from another's weights chooses it anew.
    OF_WEIGHTS = enum.auto()  # It decides which arrays a checkpoint holds, so a branch keeps it.
    PER_BLOCK = enum.auto()  # `model.pattern` may override it.
    PER_SOURCE = enum.auto()  # `data.mixture` may override it.

    # Groups for `has_role`. A field belongs to a group if it has any of the group's roles.
    OF_TRAINING = TRAINING | BUDGET | ARITHMETIC
    BEGINS_STAGE = OF_TRAINING | SCORING
    FREE_ON_RESUME = RESUMABLE | BEGINS_STAGE | BOOKKEEPING
    FREE_IN_BRANCH = FREE_ON_RESUME | RECIPE
    OUTSIDE_STEP = TRACED | BUDGET | BOOKKEEPING
