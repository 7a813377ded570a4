"""Stop strings: ends a text before the first occurrence of any of `decode.stop`."""

from collections.abc import Iterable, Iterator, Sequence


def before_stop(text: str, stops: Sequence[str]) -> str:
    """The text up to the first place at which a stop string begins."""
    return text[: min((text.find(stop) for stop in stops if stop in text), default=None)]


def has_stop(text: str, stops: Sequence[str]) -> bool:
    """Whether any stop string is in the text."""
    return any(stop in text for stop in stops)


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """`before_stop` for a stream. What may be the start of a stop string waits for more text."""
    held = ""
    for piece in pieces:
        if has_stop(held := held + piece, stops):
            break
        may_start = (at for at in range(len(held)) if any(x.startswith(held[at:]) for x in stops))
        if safe := next(may_start, len(held)):
            yield held[:safe]
            held = held[safe:]
    if rest := before_stop(held, stops):
        yield rest
