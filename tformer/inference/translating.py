"""Lines in, lines out: sorts them into pools of a few shapes."""

import collections
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tformer.inference.pooling import Line, search_in_pools
from tformer.inference.shapes import padded_length
from tformer.models.tokens import within_positions

if TYPE_CHECKING:
    from tformer.inference.model import Model

Cut = tuple[int, str]  # A line's index, and what happened to it.

_EXTRA_TOKENS = 50  # The paper lets an output be this much longer than its input.
_LEAST_ROOM = 32
_log = logging.getLogger(__name__)


def translate_lines(model: "Model", lines: Sequence[str]) -> tuple[list[str], list[Cut]]:
    """One line for each line, and what had to be cut, in the lines' order."""
    outputs, cuts = search_lines(model, lines)
    return [" ".join(model.tokenizer.decode(ids).splitlines()) for ids in outputs], cuts


def search_lines(model: "Model", lines: Sequence[str]) -> tuple[list[list[int]], list[Cut]]:
    """`translate_lines`, as ids.

    A cache as long as the limit would stay mostly empty. So a line gets the room that it is likely
    to need, and the rare one that outgrows that starts anew with more.
    """
    config, tokenizer, decode, cuts = model.config, model.tokenizer, model.decode, []
    most = within_positions(config, decode.max_source_tokens) - len(tokenizer.as_source([]))
    by_room: dict[int, list[Line]] = collections.defaultdict(list)

    def enlist(line: Line, expected: int) -> None:
        by_room[padded_length(min(line.limit, expected), _LEAST_ROOM)].append(line)

    for index, ids in enumerate(tokenizer.encode_batch([model.prefix + line for line in lines])):
        if lines[index].strip():
            source = tokenizer.as_source(ids[:most])
            enlist(Line(index, source, output_limit(model, len(source))), len(source) * 5 // 4)
            if len(ids) > most:
                cuts.append((index, f"only the first {most} of {len(ids)} tokens are read"))

    outputs: list[list[int]] = [[] for _ in lines]
    while by_room:
        room = min(by_room)
        listed = {line.number: line for line in by_room.pop(room)}
        for index, output, ended in search_in_pools(model, list(listed.values()), room):
            if output is None:
                enlist(listed[index], 2 * room)
                continue
            outputs[index] = output
            if not ended:
                cuts.append((index, f"the translation was cut at {listed[index].limit} tokens"))
    return outputs, sorted(cuts)


def output_limit(model: "Model", length: int) -> int:
    """The most tokens in the translation of a source of that length."""
    return within_positions(model.config, model.decode.max_new_tokens or length + _EXTRA_TOKENS)


def warn_of_cuts(cuts: list[Cut], first_line: int = 1) -> None:
    """Logs a warning that names the line, for each."""
    for index, message in cuts:
        _log.warning("line %d: %s", first_line + index, message)
