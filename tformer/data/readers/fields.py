"""The fields of a record beside its text. Whatever could change what is learned is read or refused.

Where the user has named the columns of text, the others are theirs to leave. In a conversation or
beside token ids, a field must be known: as a switch, as harmless, or from `data.ignore`.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from tformer.errors import InputError

WEIGHTS = ("train", "weight", "loss_mask")  # False or 0 turns the loss off.
SWITCHES = (*WEIGHTS, "label")  # So does a label of false.
_ON, _OFF = ("true", "1", "1.0"), ("false", "0", "0.0")
# These say where a record came from, or repeat what it holds.
_HARMLESS = re.compile(
    r"(.*_)?(id|uuid|idx|index|identifier|hash|source|dataset|split|subset|url|license|category"
    r"|task|topic|domain|lang|language|model|timestamp|date|length|meta|metadata)"
    r"|text|created_at|num_turns|token_type_ids|special_tokens_mask|__index_level_\d+__"
)


def with_folded_keys(value: Any) -> dict[str, Any]:
    """A record with its keys case-folded and stripped of spaces. Any other value gives `{}`."""
    items = value.items() if isinstance(value, Mapping) else ()
    return {str(key).strip().casefold(): each for key, each in items}


def switch(name: str, value: Any) -> bool | None:
    """Whether a field turns the loss on or off. None if it does neither, as a label of 0 or 1."""
    if name not in SWITCHES:
        return None
    spellings = slice(1 if name == "label" else None)
    text = str(value).strip().lower()
    return True if text in _ON[spellings] else False if text in _OFF[spellings] else None


def is_switched_off(fields: Mapping[str, Any], ignored: Collection[str]) -> bool:
    """Whether one of these fields, which have folded keys, says that they carry no loss."""
    return any(switch(x, fields[x]) is False for x in SWITCHES if x in fields and x not in ignored)


def unknown_fields(fields: Mapping[str, Any], ignored: Collection[str]) -> list[str]:
    """The names of those fields that hold something, and are neither switches nor harmless."""
    return [
        name
        for name, value in fields.items()
        if value not in (None, "", [], "[]", {}) and switch(name, value) is None
        if not (name in ignored or "*" in ignored or _HARMLESS.fullmatch(name))
    ]


def unread_error(subject: str, names: Collection[str], reader: str = "tformer") -> InputError:
    """The error for fields that could change what is learned, and that nothing would read."""
    fault = "can only be 1 or 0" if {*names} <= {*WEIGHTS} else f"{reader} does not read"
    return InputError(
        f"{subject} has {', '.join(map(repr, names))}, which {fault}: if that makes no difference "
        f"to what should be learned, pass --data.ignore={','.join(names)}"
    )
