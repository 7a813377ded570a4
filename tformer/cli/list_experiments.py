"""Lists the built-in experiments and their sweeps."""

import ast

from tformer.cli.flags import Arguments, Option
from tformer.cli.output import show
from tformer.config.loading import built_in_experiments

OPTIONS: dict[str, Option] = {}
FIELDS = ()


def run(arguments: Arguments) -> None:
    """Prints each experiment's name, summary line and sweeps, without running its file."""
    experiments = built_in_experiments()
    width = max(map(len, experiments))
    for name, path in experiments.items():
        module = ast.parse(path.read_bytes())
        summary = (ast.get_docstring(module) or "").partition("\n")[0]
        show(f"{name:<{width}}  {summary}")
        for statement in module.body:
            match statement:
                case ast.Assign([ast.Name("sweeps")], ast.Dict(keys)):
                    names = ", ".join(ast.literal_eval(key) for key in keys if key)
                    show(f"{'':<{width}}  Sweeps: {names}")
