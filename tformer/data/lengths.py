"""How long the pairs of a translation corpus are, and how a longer source is split to fit."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tformer.data.scripts import CLOSERS

_PAPERS_EXTRA = 50  # The paper lets an output be this much longer than its input.
_NO_END = (  # Full stops inside a sentence.
    r"(?<=\b[A-Z])\.|(?<=\.\w)\.|(?<=\b\w)\.(?= \w\.)",  # J. Doe, e.g., z. B.
    r"(?<=\b[DMS][rst])\.|(?<=\bMrs)\.|(?<=\bProf)\.",
    r"(?:(?<=\b[A-Z]\w)|(?<=\b[A-Z]\w\w))\.(?= \d)",  # No. 5, Fig. 2
    r"(?:(?<=\s\d)|(?<=\s\d\d))\.(?= [A-ZÄÖÜ])",  # am 3. Mai
)
_SENTENCE_END = re.compile(
    rf"(?:(?!{'|'.join(_NO_END)})\.|[!?…।؟።։])[{CLOSERS}]*\s+|[。！？][。！？{CLOSERS}]*\s*"
)
# Where a text that is too long is halved: at a sentence's end, or else a clause's, or else a space.
_BREAKS = (_SENTENCE_END, re.compile(r"[.,;:]\s+|[，；：、]"), re.compile(r"\s+"))


@dataclasses.dataclass(frozen=True)
class Lengths:
    """Limits on the lengths of a translation's source and output.

    They count tokens, the special ones included. The defaults are for a model of unknown training.
    """

    source: int = 256  # The longest source that is read at once.
    sentences: int | None = 1  # Per piece when a longer source is split. None: as many as fit.
    ratio: float = 1.0  # An output may be this many times as long as its source,
    extra: int = _PAPERS_EXTRA  # and so many tokens longer still.

    @classmethod
    def of_pairs(cls, sources: np.ndarray, targets: np.ndarray, texts: Sequence[str]) -> "Lengths":
        """The limits that suit all training pairs' lengths, and the `texts` of some sources."""
        ratio = round(max(1.0, float(targets.sum() / sources.sum())), 3)
        # Half as much again as any pair needed, because unseen ones vary a little more.
        extra = max(_PAPERS_EXTRA, math.ceil(1.5 * (targets - ratio * sources).max()))
        sentences = round(np.mean([len(_sentences(text)) for text in texts]))
        return cls(int(sources.max()), max(1, sentences), ratio, extra)

    @classmethod
    def most(cls, several: Iterable["Lengths"]) -> "Lengths":
        """Limits that hold for all the sources of a mixture."""
        return cls(*map(max, zip(*map(dataclasses.astuple, several), strict=True)))

    def output(self, source: int) -> int:
        """The most tokens in the translation of a source of that length."""
        return math.ceil(self.ratio * source) + self.extra


def in_pieces(text: str, fits: Callable[[str], bool], sentences: int | None) -> list[str]:
    """Splits a text into pieces of up to `sentences` sentences, or with None, of all of them.

    Each piece is then halved until it `fits` or is a single character.
    """
    found = _sentences(text)
    step, pieces = sentences or len(found), list[str]()
    waiting = ["".join(found[at : at + step]).strip() for at in range(0, len(found), step)][::-1]
    while waiting:
        if len(piece := waiting.pop()) < 2 or fits(piece):
            pieces.append(piece)
            continue
        breaks = (
            [m.end() for m in each.finditer(piece) if m.end() < len(piece)] for each in _BREAKS
        )
        middle = len(piece) // 2
        cut = min(next(filter(None, breaks), [middle]), key=lambda at: abs(at - middle))
        waiting += [piece[cut:].strip(), piece[:cut].strip()]
    return pieces


def _sentences(text: str) -> list[str]:
    ends = [0, *(match.end() for match in _SENTENCE_END.finditer(text)), len(text)]
    return [text[a:b] for a, b in zip(ends, ends[1:], strict=False) if text[a:b].strip()]
