"""What depends on a text's writing system: BLEU's tokenizer, and spaces between sentences."""

import collections
import unicodedata
from collections.abc import Iterable

CLOSERS = "\"'”’»)」』）"  # What may follow the end of a sentence.

# A script is known by the first word of a character's Unicode name.
_HAN, _KANA = {"CJK", "IDEOGRAPHIC", "FULLWIDTH"}, {"HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA"}
_WITHOUT_SPACES = _HAN | _KANA | {"THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "YI"}
# The share of the letters above which such scripts decide the tokenizer. It is low because names
# and code in Latin letters take many more letters per word.
_LEAST_SHARE = 0.15


def bleu_tokenizer_for(references: Iterable[str]) -> str:
    """The sacreBLEU tokenizer that suits the script of the references.

    It is `zh` for Chinese, `char` for Korean and other scripts in which spaces do not part the
    words, and else `13a`. sacreBLEU's own choices for Japanese and Korean need MeCab; characters
    need nothing.
    """
    letters = collections.Counter[str]()
    for letter, count in collections.Counter("".join(references)).items():
        letters[_script(letter)] += count * letter.isalpha()
    unspaced = sum(letters[script] for script in (*_WITHOUT_SPACES, "HANGUL"))
    if unspaced <= _LEAST_SHARE * letters.total():
        return "13a"
    return "zh" if letters["CJK"] > 0.95 * unspaced else "char"


def joined(pieces: Iterable[str]) -> str:
    """Joins pieces of text with a space between each two, but none after Chinese or Japanese."""
    parts: list[str] = []
    for piece in filter(None, map(str.strip, pieces)):
        last = (parts[-1].rstrip(CLOSERS) or " ")[-1] if parts else None
        parts += [piece] if last is None or _script(last) in _HAN | _KANA else [" ", piece]
    return "".join(parts)


def _script(character: str) -> str:
    return unicodedata.name(character, "").partition(" ")[0]
