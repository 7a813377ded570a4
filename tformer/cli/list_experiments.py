"""Lists the built-in experiments."""

import ast

from tformer.cli.flags import Arguments, Option
from tformer.config.loading import built_in_experiments

OPTIONS: dict[str, Option] = {}
FIELDS = ()


def run(arguments: Arguments) -> None:
    """Each name, with the first line of its file's docstring."""
    experiments = built_in_experiments()
    width = max(map(len, experiments))
    for name, path in experiments.items():
        doc = ast.get_docstring(ast.parse(path.read_bytes())) or ""
        summary = doc.partition("\n")[0]
        print(f"{name:<{width}}  {summary}")
