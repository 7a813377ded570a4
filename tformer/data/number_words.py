"""A generated corpus: the numbers from 0 to 999,999 in English and in Dutch words."""

import functools
import random

_ENGLISH = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
).split()
_ENGLISH_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_DUTCH = (
    "nul een twee drie vier vijf zes zeven acht negen tien elf twaalf dertien veertien "
    "vijftien zestien zeventien achttien negentien"
).split()
_DUTCH_TENS = "twintig dertig veertig vijftig zestig zeventig tachtig negentig".split()

# By count of digits. Training repeats the few short numbers, so that they are learned as well.
_TRAINING_DRAWS = {1: 1000, 2: 4000, 3: 7000, 4: 8000, 5: 10000, 6: 14000}
_HELD_OUT = {2: 5, 3: 45, 4: 150, 5: 150, 6: 150}


def english(number: int, *, british: bool = False) -> str:
    """A number in English words: "one hundred five", or if `british` "one hundred and five"."""
    if number < 20:
        return _ENGLISH[number]
    if number < 100:
        tens, units = divmod(number, 10)
        return _ENGLISH_TENS[tens - 2] + (f"-{_ENGLISH[units]}" if units else "")
    size, word = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, size)
    head = f"{english(count, british=british)} {word}"
    link = " and " if british and rest < 100 else " "
    return head + link + english(rest, british=british) if rest else head


def dutch(number: int) -> str:
    """A number in Dutch words: the units before the tens, and a space only after "duizend"."""
    if number < 20:
        return _DUTCH[number]
    if number < 100:
        tens, units = divmod(number, 10)
        link = "ën" if _DUTCH[units].endswith("e") else "en"
        return (_DUTCH[units] + link if units else "") + _DUTCH_TENS[tens - 2]
    size, word, link = (100, "honderd", "") if number < 1000 else (1000, "duizend", " ")
    count, rest = divmod(number, size)
    head = (dutch(count) if count > 1 else "") + word
    return head + link + dutch(rest) if rest else head


@functools.cache
def split_numbers() -> dict[str, list[int]]:
    """The numbers of `train`, `valid` and `test`. No number is in two of them."""
    draws, taken = random.Random(0), set[int]()
    splits: dict[str, list[int]] = {"test": [], "valid": [], "train": []}
    for split, numbers in splits.items():
        held_out = split != "train"
        for digits, count in (_HELD_OUT if held_out else _TRAINING_DRAWS).items():
            goal = len(numbers) + count
            while len(numbers) < goal:
                number = _draw(draws, digits)
                # A number that is one word, such as "twelve", cannot be inferred from others.
                if number not in taken and not (held_out and english(number).isalpha()):
                    numbers.append(number)
                    taken.update([number] if held_out else [])
        numbers.sort(key=lambda _: draws.random())
    return splits


@functools.cache
def number_pairs(split: str) -> list[tuple[str, str]]:
    """A split's numbers as English and Dutch pairs. Every other one has the British "and"."""
    numbers = enumerate(split_numbers()[split])
    return [(english(number, british=line % 2 == 1), dutch(number)) for line, number in numbers]


def _draw(draws: random.Random, digits: int) -> int:
    """A random number of that many digits. Zeros are frequent, as in the numbers people type.

    Only `random()` is used: Python keeps that sequence, and no other, the same in every version.
    """
    number = int(draws.random() * 10) if digits == 1 else 1 + int(draws.random() * 9)
    for _ in range(digits - 1):
        number = 10 * number + max(0, int(draws.random() * 12) - 2)
    return number
