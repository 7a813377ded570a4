"""The trials that a folder's latest sweep plans to run, so that a report can show its progress."""

import json
from collections.abc import Sequence

from tformer.data.writing import writing
from tformer.runs.folder import StoragePath, write_whole

_FILE = ".planned.json"


def write_plan(root: StoragePath, names: Sequence[str], count: int) -> None:
    """Records the planned trials. An adaptive search knows their `count`, but not their `names`."""
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
    write_whole(root / _FILE, json.dumps({"trials": [*names], "count": count}))


def waiting_trials(root: StoragePath) -> int:
    """How many of the planned trials have no folder yet."""
    if not (root / _FILE).exists():
        return 0
    plan = json.loads((root / _FILE).read_bytes())
    begun = {path.parent.name for path in (root / "trials").glob("*/config.json")}
    is_search = plan["count"] > len(plan["trials"])
    return max(0, plan["count"] - len(begun if is_search else begun & {*plan["trials"]}))
