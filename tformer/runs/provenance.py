"""Records a launch's provenance: the user's code and repository, the command, and versions."""

import functools
import importlib.metadata
import platform
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tformer import __version__
from tformer.config.experiment import Experiment, own_parts, with_origin
from tformer.config.sources import imported_files, is_own, source_of
from tformer.data.cache import package_digests
from tformer.runs.definitions import definitions

_TRAINING_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "tokenizers")
_LIBRARIES = (*_TRAINING_LIBRARIES, "orbax-checkpoint", "sacrebleu")


def with_provenance(experiment: Experiment) -> Experiment:
    """The experiment with its code, the user's repository and the command noted in its origin.

    A sweep calls this once, so that all its trials share them.
    """
    origin = (experiment := with_code(experiment)).origin
    # Without the command line, it is a script's name alone: its arguments may hold secrets.
    launch = {"command": sys.argv[0], **origin.launch, "directory": str(Path.cwd())}
    launch["repository"] = _repository(None if origin.is_built_in else origin.file, origin.files)
    return with_origin(experiment, launch=launch)


def with_code(experiment: Experiment) -> Experiment:
    """The experiment with the user's code and tformer's, as they are now, noted in its origin."""
    if modules := _modules_of_own_code(experiment):
        experiment = _with_files_of(modules, experiment)
    return with_origin(experiment, definitions=definitions(experiment), package=package_digests())


@functools.cache
def installation() -> dict[str, Any]:
    """Library versions, and the commit of the checkout of tformer, if this is one."""
    ours = {"tformer": __version__, "python": platform.python_version()}
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    commit = _git(f"--git-dir={Path(__file__).parents[2] / '.git'}", "rev-parse", "HEAD")
    return {"versions": ours | versions, "git_commit": commit}


def is_upgraded(record: dict[str, Any]) -> bool:
    """Whether the run's last launch had another version of tformer or of a library for training."""
    was, now = record.get("versions", {}), installation()["versions"]
    return any(was.get(name) != now[name] for name in ("tformer", *_TRAINING_LIBRARIES))


def _modules_of_own_code(experiment: Experiment) -> list[dict[str, Any]]:
    """The globals of each script or module that gave the experiment one of its own functions.

    Experiment files are left out, since loading has noted those already.
    """
    functions = (
        x for part in own_parts(experiment, unused_too=True).values() for x in part.values()
    )
    namespaces = (getattr(function, "__globals__", {}) for function in functions)
    return [
        each
        for each in namespaces
        if each.get("__file__")
        and is_own(each)
        and (each["__name__"] == "__main__" or "__source__" not in each)
    ]


def _with_files_of(modules: list[dict[str, Any]], experiment: Experiment) -> Experiment:
    """The experiment with these modules' source files, and those they import, in its origin.

    The module or the running script that sets `experiment` counts as the experiment file.
    """
    script = vars(sys.modules["__main__"])
    if "experiment" in script and script.get("__file__") and is_own(script):
        modules = [*modules, script]
    file, files = None, dict(experiment.origin.files)
    for namespace in modules:
        path = Path(namespace["__file__"]).resolve()
        files[path.name] = text = source_of(namespace, namespace["__file__"])
        imported_files(text, files, namespace.get("__package__") or "")
        file = path if "experiment" in namespace else file
    return with_origin(experiment, file=file, files=files, is_built_in=False)


def _repository(file: Path | None, names: Iterable[str]) -> dict[str, Any] | None:
    """The commit and dirtiness of the git repository around `file`, or the current folder.

    Of untracked files, only `names` make it dirty. None outside a repository.
    """
    in_folder = "-C", str(file.parent if file else Path.cwd())
    if not (commit := _git(*in_folder, "rev-parse", "HEAD")):
        return None
    changed = _git(*in_folder, "status", "--porcelain", "--untracked-files=no")
    untracked = file and _git(*in_folder, "ls-files", "--others", "--", *names)
    return {"commit": commit, "dirty": bool(changed or untracked)}


def _git(*arguments: str) -> str | None:
    """The output of a git command, or None if it fails or git is missing."""
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.strip()
