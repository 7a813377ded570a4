"""`--top`, which `generate` and `fill` share."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tformer.cli.flags import Arguments
from tformer.errors import ConfigError

if TYPE_CHECKING:
    from tformer.runs.guessing import Candidate


def candidate_count(arguments: Arguments) -> int:
    """The flag's value, or 0 if it is unset."""
    text = arguments.options["top"]
    if text is not None and not (text.isdecimal() and int(text)):
        raise ConfigError(f"--top must be a whole number of at least 1, not {text!r}")
    return int(text or 0)


def candidate_table(candidates: Iterable["Candidate"]) -> str:
    """A probability and a token on each line. Quotes show a token's spaces and line breaks."""
    return "\n".join(
        f"{each.probability:.4f}\t{json.dumps(each.token, ensure_ascii=False)}"
        for each in candidates
    )
