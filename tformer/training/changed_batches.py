"""Warns when a resumed run gets other batches, because this version reads its files differently."""

import logging

from tformer.runs.folder import RunFolder
from tformer.tasks.task import Task

_REPLAYED_STEPS = 300
_log = logging.getLogger(__name__)


def tell_of_changed_batches(run: RunFolder, task: Task, start: int) -> None:
    """Logs a warning if the task's training rows differ from those that the run began with.

    The fingerprints must have matched already, so that the cause cannot be an edited file.
    """
    known = run.record().get("inputs", {}).get("rows")
    has_changed = known != task.rows_digest if known else _counts_differ(run, task)
    if has_changed is None:
        _log.info(
            "This run kept no record of its batches. They are the same as before, unless "
            "CHANGELOG.md lists one of its files as read differently now"
        )
    elif has_changed:
        _log.warning(
            "the run's batches changed: this version reads its files differently than the one that "
            "trained it to step %d did. It goes on with the new reading, in validation too",
            start,
        )


def _counts_differ(run: RunFolder, task: Task) -> bool | None:
    """Whether the first batches hold other numbers of tokens than the run logged.

    This is for runs of format 1, which have no digest of their rows. Returns None where the counts
    tell nothing, as when running text fills every batch.
    """
    rows = [x for x in run.metrics() if x["split"] == "train" and x["step"] <= _REPLAYED_STEPS]
    if not rows:
        return None
    batches = (task.batch(step) for step in range(1, rows[-1]["step"] + 1))
    counts = [round(float(batch["weights"].sum())) for batch in batches]
    if any(sum(counts[: row["step"]]) != row["tokens"] for row in rows):
        return True
    return False if len(set(counts)) > 1 else None
