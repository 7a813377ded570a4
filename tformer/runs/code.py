"""How today's source code differs from that behind a run.

The user's own code is known by its definitions (`definitions.py`), and each file of tformer by a
digest of its syntax. Whether a difference in those files matters, and what syntax cannot show, such
as a file that a task reads, is found by computing (`probes.py`).
"""

import ast
import difflib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tformer import __version__
from tformer.config.experiment import Experiment
from tformer.config.record import Record
from tformer.config.sources import syntax_tree
from tformer.data.cache import fingerprint
from tformer.errors import RunError
from tformer.runs.definitions import without_names
from tformer.runs.folder import RunFolder

Code = dict[str, Any]  # The `code` of a stage in config.json. docs/run_folder.md lists its keys.

ACCEPT = "pass --accept_code_change (in Python, accept_code_change=True)"
_EDITS = {"replace": "{was} is now {now}", "delete": "{was} is gone", "insert": "{now} is new"}
_SHOWN_CHANGES, _SHOWN_CHARACTERS = 5, 200


def recorded_code(record: Record) -> Code:
    """The code of a run's latest stage. Empty if the run has recorded none."""
    return record.get("stages", [{}])[-1].get("code", {})


def own_edits(
    run: RunFolder, code: Code, experiment: Experiment, parts: Collection[str] | None = None
) -> str:
    """A phrase on how the experiment's own code differs from `code`, or "" if it does not.

    With `parts`, such as "task", only those are compared.
    """
    found = list[str]()
    for part, now in experiment.origin.definitions.items():
        if parts is not None and part not in parts:
            continue
        was = code.get("definitions", {}).get(part, now)
        if without_names(was) != without_names(now):
            found += (f"in its {part}, {edit}" for edit in _edits(was, now))
        if excerpts := code.get("excerpts", {}).get(part):
            lost = _lost(excerpts, run, code, experiment)[:1]
            found += (f"in its {part}, {_shown(text.splitlines())} is gone" for text in lost)
    return _first_few(found)


def edited_files(record: Record, experiment: Experiment) -> str:
    """The files of tformer that differ from the run's, or "" if none is known to."""
    was, now = record.get("package", {}), experiment.origin.package
    names = sorted(was.keys() | now.keys()) if was and now else []
    return _first_few([f"tformer/{name}" for name in names if was.get(name) != now.get(name)])


def is_edited(run: RunFolder, record: Record, experiment: Experiment) -> bool:
    """Whether the user's own code or a file of tformer differs from the run's."""
    in_own = own_edits(run, recorded_code(record), experiment)
    return bool(in_own or edited_files(record, experiment))


def code_digest(code: Code) -> str:
    """A short hash that is equal for runs of the same source code."""
    own = {part: without_names(texts) for part, texts in code.get("definitions", {}).items()}
    return fingerprint(own, code.get("package"), code.get("excerpts"))[:6]


def check_own_code(
    run: RunFolder, record: Record, experiment: Experiment, parts: Collection[str] | None = None
) -> None:
    """Refuses to use a run's weights with edited code of the user's, unless they accept that.

    Another version of tformer may change the code of its own experiments.
    """
    code, origin = recorded_code(record), experiment.origin
    is_upgrade = origin.is_built_in and code.get("built_in") not in (None, __version__)
    if not (origin.accepts_code_change or is_upgrade) and (
        difference := own_edits(run, code, experiment, parts)
    ):
        copy = f"; {run.path / code['file']} is the file as it was" if code.get("file") else ""
        raise other_code_error(run, difference + copy)


def other_code_error(run: RunFolder, difference: str) -> RunError:
    """The refusal of a run whose code has changed as `difference` says."""
    return RunError(
        f"{run.path} was trained with other code ({difference}): undo that, train anew with "
        f"--restart or another --workdir, or to use its weights with the new code {ACCEPT}"
    )


def _lost(excerpts: list[str], run: RunFolder, code: Code, experiment: Experiment) -> list[str]:
    """The statements of `excerpts` that the run's copies have and today's files lack.

    An older format has excerpts in place of definitions. The shortest statement comes first, as it
    shows the edit best.
    """

    def pieces(texts: Iterable[str]) -> set[str]:
        nodes = (node for text in texts for node in ast.walk(syntax_tree(text)))
        return {ast.unparse(node) for node in nodes if isinstance(node, ast.stmt | ast.Lambda)}

    copies = pieces(path.read_text("utf-8") for path in run.code_files(code["folder"]))
    return sorted(pieces(excerpts) & (copies - pieces(experiment.origin.files.values())), key=len)


def _edits(was: list[str], now: list[str]) -> Iterator[str]:
    """A phrase for each stretch of lines in which two lists of definitions differ."""
    old, new = (ast.unparse(ast.parse("\n".join(texts))).splitlines() for texts in (was, now))
    for kind, *span in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if kind in _EDITS:
            lines = old[span[0] : span[1]], new[span[2] : span[3]]
            yield _EDITS[kind].format(was=_shown(lines[0]), now=_shown(lines[1]))


def _shown(lines: list[str]) -> str:
    text = "; ".join(filter(None, map(str.strip, lines)))
    return f"`{text}`" if len(text) <= _SHOWN_CHARACTERS else f"`{text[:_SHOWN_CHARACTERS]}…`"


def _first_few(phrases: list[str]) -> str:
    rest = len(phrases) - _SHOWN_CHANGES
    return "; ".join(phrases[:_SHOWN_CHANGES]) + (f"; and {rest} more" if rest > 0 else "")
