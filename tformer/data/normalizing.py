"""Unicode normalisation, so that texts that look the same are the same to an encoder-decoder."""

import unicodedata

# White space, the soft hyphen, zero-width spaces, the byte-order mark, and marks of direction. The
# two joiners are not among them: at the end of a Persian or Malayalam word they change its shape.
_INVISIBLE = (
    "".join(filter(str.isspace, map(chr, range(0x3001))))
    + "\xad\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e"
    + "\u2060\u2066\u2067\u2068\u2069\ufeff"
)
# Hangul's fillers, the empty Braille cell, and the selectors of a variant such as an emoji.
_SHAPELESS = "\u115f\u1160\u3164\uffa0\u2800" + "".join(map(chr, range(0xFE00, 0xFE10)))


def normalized(text: str) -> str:
    """The text in Unicode's composed form, NFC, and with nothing invisible at either end."""
    return unicodedata.normalize("NFC", text.strip(_INVISIBLE))


def folded(text: str) -> str:
    """The form in which two texts are compared."""
    return normalized(text).casefold()


def is_blank(text: str) -> bool:
    """Whether a text has only spaces, control and format characters, and other invisible ones."""
    kinds = "Zs", "Zl", "Zp", "Cc", "Cf"
    return all(unicodedata.category(x) in kinds or x in _SHAPELESS for x in text)
