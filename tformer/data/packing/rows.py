"""Which whole examples share each training row, as files in the token cache."""

import array
from pathlib import Path

import numpy as np

from tformer.config.fields import Suggested
from tformer.data.packing.bin_packing import pack
from tformer.data.packing.token_cache import RowOrder
from tformer.errors import InputError

# The share of the examples that a length which the user did not choose may drop.
_MOST_TOO_LONG = 0.03


class PackedRows:
    """The rows that `write_rows` saved in a folder.

    `starts` is where each part of each example, such as its source, begins in the token cache.
    """

    def __init__(self, folder: Path) -> None:
        self.starts, self._members, self._row_starts = (
            np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
            for name in ("starts", "members", "row_starts")
        )
        self._order = RowOrder(len(self))

    def __len__(self) -> int:
        return len(self._row_starts) - 1

    def at(self, seed: int, row_numbers: range) -> list[list[int]]:
        """The indices of the examples in each row with one of these numbers in the `RowOrder`."""
        rows, starts = (row for _, row in self._order.rows(seed, row_numbers)), self._row_starts
        return [self._members[starts[row] : starts[row + 1]].tolist() for row in rows]

    def parts(self, tokens: np.ndarray, example: int, count: int) -> list[list[int]]:
        """The ids of each part of one example, where every example has `count` parts."""
        bounds = self.starts[count * example : count * (example + 1) + 1].tolist()
        return [tokens[start:end].tolist() for start, end in zip(bounds, bounds[1:], strict=False)]


def write_rows(folder: Path, lengths: np.ndarray, needed: np.ndarray, max_length: int) -> dict:
    """Packs examples into rows, and saves in `folder` which examples each row holds.

    `lengths` are those of each example's parts in the token cache. `needed` counts the positions
    that it takes among the sources and in the last stack. The result has, for those two sides, a
    row's widths as "room" and the shares of "padding".
    """
    np.save(folder / "starts.npy", np.concatenate([[0], lengths.cumsum()]))
    # Source rows are as much longer or shorter as the sources are, so both sides fill together.
    totals = needed.sum(0).tolist()
    widths = max(int(needed[:, 0].max()), round(max_length * totals[0] / totals[1])), max_length
    members, row_starts = array.array("q"), array.array("q", [0])
    for row in pack(needed, widths):
        members.extend(row)
        row_starts.append(len(members))
    np.save(folder / "members.npy", members)
    np.save(folder / "row_starts.npy", row_starts)
    rows = len(row_starts) - 1
    padding = [
        1 - total / (rows * size) for total, size in zip(totals, widths, strict=True) if size
    ]
    return {"room": widths, "padding": padding}


def describe_rows(summary: dict) -> str:
    """For the log: the rows' widths and padding, and the counts of dropped examples."""
    source, target = summary["room"]
    widths = f"{source} source + {target} target" if source else target
    padding = " + ".join(f"{share:.1%}" for share in summary["padding"])
    dropped = "dropped {empty:,} with an empty side, {too_long:,} too long".format(**summary)
    return f"in rows of {widths} tokens, with {padding} padding; {dropped}"


def drops_too_many(max_length: int, too_long: int, kept: int) -> bool:
    """Whether a length that the user did not choose loses more examples than they would expect."""
    return isinstance(max_length, Suggested) and too_long > _MOST_TOO_LONG * (kept + too_long)


def too_long_error(subject: str, needed: np.ndarray, max_length: int) -> InputError:
    """The error for examples whose lengths, `needed`, too often exceed `max_length`.

    `subject` names the examples, as in "pairs of train.tsv".
    """
    most, nearly = needed.max(), np.quantile(needed, 0.99, method="higher")
    fewer = f" and {nearly} keeps 99%" if nearly < most else ""
    drop = ". To drop them, set --data.max_length yourself" if needed.min() <= max_length else ""
    return InputError(
        f"{(needed > max_length).sum():,} of the {len(needed):,} {subject} are longer "
        f"than data.max_length={max_length}, and would be dropped: --data.max_length={most} keeps "
        f"all{fewer}{drop}"
    )
