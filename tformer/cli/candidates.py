"""How commands print alternatives: the candidates of `--top`, and `decode.num_outputs`."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tformer.inference.top_tokens import Candidate


def candidate_table(candidates: Iterable["Candidate"]) -> str:
    """A table of probabilities and tokens. Quotes show a token's spaces and line breaks."""
    return "\n".join(
        f"{each.probability:.4f}\t{json.dumps(each.token, ensure_ascii=False)}"
        for each in candidates
    )


def json_line(alternatives: Iterable[Any]) -> str:
    """Dataclasses, such as outputs with their scores, as a JSON list on one line."""
    return json.dumps([*map(vars, alternatives)], ensure_ascii=False)
