"""Warns at the end of a run that has overfitted its training data."""

import logging
from collections.abc import Sequence

from tformer.runs.folder import Metrics

# The least rise of the validation loss, relative and absolute, that is worth a warning.
# A smaller one is noise, or too little to act on.
_SHARE, _NATS = 0.01, 0.01
_log = logging.getLogger(__name__)


def tell_of_overfitting(rows: Sequence[Metrics], label: str) -> None:
    """Warns if the validation loss has risen from its lowest while the training loss fell."""
    valid = [row for row in rows if row["split"] == "valid"]
    train = [row for row in rows if row["split"] == "train"]
    if not valid:
        return
    best, last = min(valid, key=lambda row: row["loss"]), valid[-1]
    until_best = [row for row in train if row["step"] <= best["step"]]
    has_risen = last["loss"] - best["loss"] > max(_SHARE * best["loss"], _NATS)
    if has_risen and until_best and train[-1]["loss"] < until_best[-1]["loss"]:
        _log.warning(
            "%sthe model overfits: its validation loss rose from %.4g at step %d to %.4g at step "
            "%d, while its training loss fell. More text helps most; else try a higher "
            "--model.dropout or --train.token_dropout, or a shorter run",
            *(label, best["loss"], best["step"], last["loss"], last["step"]),
        )
