"""Lines in, lines out: splits the long ones, and sorts all into batches of a few shapes."""

import collections
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tformer.data.lengths import in_pieces
from tformer.data.normalizing import is_blank
from tformer.data.scripts import joined
from tformer.errors import InputError
from tformer.inference.bundle import ModelBundle
from tformer.inference.continuous_batching import Line, search_continuously
from tformer.inference.shapes import padded_length
from tformer.models.tokens import within_positions

_LEAST_CAPACITY = 32
_log = logging.getLogger(__name__)


class Translations(NamedTuple):
    """`cut` gives, by a line's index, the limit that it met. `split` lines were read in pieces."""

    lines: list[str]
    cut: dict[int, int]
    split: int


def translate_lines(model: ModelBundle, lines: Sequence[str], first: int = 0) -> Translations:
    """One line for each line. `first` is the index of the first of them in the whole input."""
    pieces, searched = [list[str]() for _ in lines], list[Line]()
    for index, sources in enumerate(_sources(model, [*map(model.as_read, lines)], first)):
        for piece, source in enumerate(sources):
            limit = output_limit(model, len(source))
            searched.append(Line(len(searched), source, limit, (first + index, piece)))
    cut: dict[int, int] = {}
    for line, (ids, ended) in zip(searched, search_lines(model, searched), strict=True):
        index = line.place[0] - first
        pieces[index].append(" ".join(model.tokenizer.decode(ids).splitlines()))
        cut |= {} if ended else {index: line.limit}
    outputs = [each[0] if len(each) == 1 else joined(each) for each in pieces]
    return Translations(outputs, cut, sum(len(each) > 1 for each in pieces))


def search_lines(model: ModelBundle, lines: Sequence[Line]) -> list[tuple[list[int], bool]]:
    """For lines numbered from 0: the ids of each output, and whether it ended within its limit.

    A cache as long as the limit would stay mostly empty. So a line gets the capacity that it is
    likely to need, and the rare one that outgrows that starts anew with more.
    """
    by_capacity: dict[int, list[Line]] = collections.defaultdict(list)

    def enlist(line: Line, expected: int) -> None:
        by_capacity[padded_length(min(line.limit, expected), _LEAST_CAPACITY)].append(line)

    for line in lines:
        enlist(line, max(len(line.source), model.decode.min_new_tokens or 0) * 5 // 4)
    found = {}
    while by_capacity:
        capacity = min(by_capacity)
        for number, ids, ended in search_continuously(model, by_capacity.pop(capacity), capacity):
            if ids is None:
                enlist(lines[number], 2 * capacity)
            else:
                is_forced = (
                    model.rules.forced_end is not None and len(ids) + 1 >= lines[number].limit
                )
                found[number] = ids, ended and not is_forced
    return [found[line.number] for line in lines]


def output_limit(model: ModelBundle, length: int) -> int:
    """The most tokens in the translation of a source of that length."""
    limit = model.decode.max_new_tokens or model.lengths.output(length)
    return within_positions(model.config, limit)


def warn_of_cuts(translations: Translations, first: int = 0) -> None:
    """Logs a warning that names the line, for each output that had not ended at its limit."""
    for index, limit in translations.cut.items():
        _log.warning(
            "line %d: the translation was cut at %d tokens; see decode.max_new_tokens",
            *(first + index + 1, limit),
        )


def _sources(model: ModelBundle, lines: Sequence[str], first: int) -> Iterator[list[list[int]]]:
    """What the encoder reads of each line: nothing, all of it, or each of its pieces."""
    tokenizer, asked = model.tokenizer, model.decode.max_source_tokens
    most = within_positions(model.config, asked or model.lengths.source)

    def read(texts: Sequence[str]) -> list[list[int]]:
        encoded = tokenizer.encode_batch([model.prefix + text for text in texts], first)
        return list(map(tokenizer.as_source, encoded))

    def fits(text: str) -> bool:
        return len(read([text])[0]) <= most

    for line, whole in zip(lines, read(lines), strict=True):
        if is_blank(line) or len(whole) <= most:
            yield [] if is_blank(line) else [whole]
            continue
        sources = read(in_pieces(line, fits, model.lengths.sentences))
        longest = max(map(len, sources))
        if len(read([""])[0]) >= most or within_positions(model.config, longest) < longest:
            raise InputError(
                f"a source of {most} tokens has no room for text beside its special tokens and "
                "data.prefix: raise decode.max_source_tokens, or shorten the prefix"
            )
        yield sources
