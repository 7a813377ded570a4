"""Translates lines: splits the long ones, and sorts all into batches of a few shapes."""

import collections
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tformer.data.lengths import in_pieces
from tformer.data.normalizing import is_blank
from tformer.data.scripts import joined
from tformer.errors import InputError
from tformer.inference.continuous_batching import Line, search_continuously
from tformer.inference.searching import Hypothesis, Output, before_stop, has_stop
from tformer.inference.texts import padded_length

if TYPE_CHECKING:
    from tformer.inference.model import Model

_LEAST_CAPACITY = 32
_log = logging.getLogger(__name__)


class Translations(NamedTuple):
    """The outputs of each line, and which lines were too long.

    `cut` maps the index of each line whose output was cut to the limit that it met. `split` counts
    the lines that were translated in pieces.
    """

    outputs: list[list[Output]]
    cut: dict[int, int]
    split: int

    @property
    def lines(self) -> list[str]:
        """The first output of each line."""
        return [each[0].text for each in self.outputs]


def translate_lines(model: "Model", lines: Sequence[str], first: int = 0) -> Translations:
    """The outputs of each line. `first` is the index of the first of them in the whole input."""
    decode, searched = model.decode, list[Line]()
    sources = list(_sources(model, [*map(model.as_read, lines)], first))
    for index, sample in itertools.product(range(len(lines)), range(decode.samples)):
        for piece, source in enumerate(sources[index]):
            key_indices = first + index, piece, sample
            searched.append(
                Line(len(searched), source, output_limit(model, len(source)), key_indices)
            )
    pieces, cut = collections.defaultdict[tuple[int, int], list](list), dict[int, int]()
    for line, found in zip(searched, search_lines(model, searched), strict=True):
        index, _, sample = line.key_indices
        texts = [model.tokenizer.decode(each.ids) for each in found]
        kept = (" ".join(before_stop(text, decode.stop).splitlines()) for text in texts)
        pieces[index - first, sample].append([*map(Output, kept, (x.score for x in found))])
        if not (found[0].ended or has_stop(texts[0], decode.stop)):
            cut[index - first] = line.limit
    outputs = [
        [x for sample in range(decode.samples) for x in _join_pieces(pieces[index, sample])]
        for index in range(len(lines))
    ]
    return Translations(outputs, cut, sum(len(each) > 1 for each in sources))


def _join_pieces(pieces: list[list[Output]]) -> list[Output]:
    """The n-best list of a line from those of its pieces, whose scores add up."""
    if len(pieces) == 1:
        return pieces[0]
    best, count = [(0.0, list[str]())], max(map(len, pieces), default=1)
    for outputs in pieces:
        longer = [(score + x.score, [*texts, x.text]) for score, texts in best for x in outputs]
        best = sorted(longer, key=lambda each: -each[0])[:count]
    return [Output(joined(texts), score) for score, texts in best]


def search_lines(model: "Model", lines: Sequence[Line]) -> list[list[Hypothesis]]:
    """The n-best list of each of these lines, which are numbered from 0.

    A KV cache as long as the limit would stay mostly empty. So a line gets the capacity that it is
    likely to need, and the rare one that outgrows that starts anew with more.
    """
    by_capacity: dict[int, list[Line]] = collections.defaultdict(list)

    def enlist(line: Line, expected: int) -> None:
        by_capacity[padded_length(min(line.limit, expected), _LEAST_CAPACITY)].append(line)

    for line in lines:
        enlist(line, max(len(line.source), model.decode.min_new_tokens or 0) * 5 // 4)
    found = {}
    while by_capacity:
        group = by_capacity.pop(capacity := min(by_capacity))
        if len(group) < model.decode.lines_at_once and 2 * capacity in by_capacity:
            by_capacity[2 * capacity] += group  # Each batch idles rows while its last lines end.
            continue
        for number, best in search_continuously(model, group, capacity):
            if best is None:
                enlist(lines[number], 2 * capacity)
            else:  # An end token that was forced at the limit has cut the text, too.
                longest = lines[number].limit - (model.rules.forced_end is not None)
                found[number] = [x._replace(ended=x.ended and len(x.ids) < longest) for x in best]
    return [found[line.number] for line in lines]


def output_limit(model: "Model", length: int) -> int:
    """The most tokens in the translation of a source of that length."""
    limit = model.decode.max_new_tokens or model.lengths.output(length)
    return model.within_positions(limit)


def warn_of_cuts(translations: Translations, first: int = 0) -> None:
    """Logs a warning that names the line, for each output that had not ended at its limit."""
    for index, limit in translations.cut.items():
        _log.warning(
            "line %d: the translation was cut at %d tokens; see decode.max_new_tokens",
            *(first + index + 1, limit),
        )


def _sources(model: "Model", lines: Sequence[str], first: int) -> Iterator[list[list[int]]]:
    """What the encoder reads of each line: nothing, all of it, or each of its pieces."""
    tokenizer, asked = model.tokenizer, model.decode.max_source_tokens
    most = model.within_positions(asked or model.lengths.source)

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
        if len(read([""])[0]) >= most or model.within_positions(longest) < longest:
            raise InputError(
                f"a source of {most} tokens has no room for text beside its special tokens and "
                "data.prefix: raise decode.max_source_tokens, or shorten the prefix"
            )
        yield sources
