"""Picks the command, and turns bad input into one line and an exit status."""

import os
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType

from tformer import __version__
from tformer.cli import (
    classify,
    cluster,
    embed,
    evaluate,
    explain,
    export,
    fill,
    flags,
    generate,
    list_experiments,
    plan,
    process,
    report,
    score,
    supervisor,
    sweep,
    train,
    translate,
)
from tformer.cli.output import show
from tformer.data.writing import writing
from tformer.devices.allocator import keep_freed_memory
from tformer.devices.failures import explained_failures
from tformer.errors import ConfigError, TformerError

# Each has a docstring, OPTIONS, the FIELDS of the config that it takes, and run(arguments).
# They import JAX inside `run`, so that --help and a mistyped flag are answered at once.
COMMANDS: dict[str, ModuleType] = {
    "train": train,
    "evaluate": evaluate,
    "translate": translate,
    "generate": generate,
    "fill": fill,
    "classify": classify,
    "embed": embed,
    "score": score,
    "explain": explain,
    "sweep": sweep,
    "report": report,
    "export": export,
    "plan": plan,
    "list": list_experiments,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit status."""
    try:
        try:
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        finally:
            _flush_stdout()
    except KeyboardInterrupt:
        return cluster.leave(130)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        return 141
    except (TformerError, OSError) as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return cluster.leave(2 if isinstance(error, ConfigError) else 1)
    except Exception:
        if cluster.has_joined():
            traceback.print_exc()
            cluster.leave(1)
        raise
    return status


def _flush_stdout() -> None:
    """Flushes stdout. What cannot be written is dropped, or Python would complain at its exit."""
    try:
        with writing("stdout"):
            print(end="", flush=True)  # Unlike `sys.stdout.flush`, it copes with a closed stdout.
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _dispatch(argv: list[str]) -> int:
    line = flags.CommandLine(argv, COMMANDS)
    name, command, given = line.name, COMMANDS[line.name], line.values
    process.set_up_logging(supervisor.link().share.label if supervisor.is_child() else "")
    if given["version"]:
        show(f"tformer {__version__}")
        return 0
    if any(given.get(name) for name in cluster.OPTIONS) and not given["help"]:
        keep_freed_memory()
        cluster.join(given)  # First, because an experiment's file may already compute with JAX.
    if command is sweep and not given["help"] and not supervisor.is_child():
        return supervisor.supervise(main, argv, given["workers"] or 1)
    arguments = line.arguments()
    if arguments.options["help"]:
        show(_help(name, arguments))
        return 0
    with explained_failures("a smaller --decode.batch_size or --decode.beam_size, or --mesh.fsdp"):
        command.run(arguments)
    return 0


def _help(name: str, arguments: flags.Arguments) -> str:
    commands = "\n".join(
        f"  {each:<10} {str(command.__doc__).splitlines()[0]}" for each, command in COMMANDS.items()
    )
    command, chosen = COMMANDS[name], arguments.options.get("experiment")
    experiment = arguments.experiment
    described = flags.describe(command.OPTIONS | flags.SHARED_OPTIONS, command.FIELDS, experiment)
    values = f", with the values of the experiment {chosen}" if chosen else ""
    return (
        f"Usage: tformer [COMMAND] [FLAGS]\n\n{commands}\n\nFlags of {name}{values}:\n{described}"
    )
