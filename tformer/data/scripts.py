"""What follows from the script that a text is written in."""

import collections
import unicodedata
from collections.abc import Iterable

CLOSERS = "\"'”’»)」』）"  # What may follow the end of a sentence.

# By the first word of a character's Unicode name.
_HAN, _KANA = {"CJK", "IDEOGRAPHIC", "FULLWIDTH"}, {"HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA"}
_WITHOUT_SPACES = _HAN | _KANA | {"THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "YI"}
_LEAST_SHARE = 0.15  # Of the letters. Names and code in Latin letters take many more per word.


def bleu_tokenizer_for(references: Iterable[str]) -> str:
    """sacreBLEU's `zh` for Chinese, `char` where spaces do not part the words, and else `13a`.

    Its own choices for Japanese and Korean need MeCab; characters need nothing.
    """
    letters = collections.Counter[str]()
    for letter, count in collections.Counter("".join(references)).items():
        letters[_script(letter)] += count * letter.isalpha()
    unspaced = sum(letters[script] for script in (*_WITHOUT_SPACES, "HANGUL"))
    if unspaced <= _LEAST_SHARE * letters.total():
        return "13a"
    return "zh" if letters["CJK"] > 0.95 * unspaced else "char"


def joined(pieces: Iterable[str]) -> str:
    """With a space between each two, but not after Chinese or Japanese."""
    parts: list[str] = []
    for piece in filter(None, map(str.strip, pieces)):
        last = (parts[-1].rstrip(CLOSERS) or " ")[-1] if parts else None
        parts += [piece] if last is None or _script(last) in _HAN | _KANA else [" ", piece]
    return "".join(parts)


def _script(character: str) -> str:
    return unicodedata.name(character, "").partition(" ")[0]
