"""Says so when a run resumes on other batches, because its files are read otherwise by now."""

import logging

from tformer.runs.folder import RunFolder
from tformer.training.task import Task

_REPLAYED_STEPS = 300
_log = logging.getLogger(__name__)


def tell_of_changed_batches(run: RunFolder, task: Task, start: int) -> None:
    """The fingerprints have matched, so the files' bytes are those that the run knew."""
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
    """Format 1 has no digest, but it logged how many tokens its first batches held.

    Returns None where that tells nothing, as when running text fills every batch.
    """
    rows = [x for x in run.metrics() if x["split"] == "train" and x["step"] <= _REPLAYED_STEPS]
    if not rows:
        return None
    batches = (task.batch(step) for step in range(1, rows[-1]["step"] + 1))
    counts = [round(float(batch["weights"].sum())) for batch in batches]
    if any(sum(counts[: row["step"]]) != row["tokens"] for row in rows):
        return True
    return False if len(set(counts)) > 1 else None
