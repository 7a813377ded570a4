"""Checks chat messages from a record or a caller, and gives them one form: role and content."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tformer.errors import InputError, one_line

Messages = list[dict[str, str]]

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "developer", "tool")},
    **{"human": "user", "gpt": "assistant"},  # ShareGPT's names for the roles.
}
_SPELT_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""", re.IGNORECASE)
_MOST_MESSAGES = 2000  # The cost is quadratic: each reply renders all that comes before it.


class Conversation(str):
    """A cell that holds chat messages as JSON text. `location` is its file and row, for errors."""

    location: str

    @staticmethod
    def of_record(record: Any, column: str, location: str) -> "Conversation":
        """The checked messages in a record's `column`, after the prompt in any `system` column."""
        try:
            record, column = with_folded_keys(record), column.strip().casefold()
            if record.get(column) is None:
                raise InputError(f"there is no {column!r}")
            if record.get("tools") not in (None, "", [], "[]"):
                raise InputError("it has tools, which tformer does not pass to a template")
            messages = checked_messages(_parsed(record[column]))
            if (system := record.get("system")) and messages[0]["role"] != "system":
                messages[:0] = checked_messages([{"role": "system", "content": system}])
            if not any(message["role"] == "assistant" for message in messages[1:]):
                raise InputError("the conversation has no reply of the assistant's to learn")
        except InputError as error:
            raise InputError(f"{location}: {error}") from None
        cell = Conversation(json.dumps(messages, ensure_ascii=False))
        cell.location = location
        return cell


def is_conversation(value: Any) -> bool:
    """Whether a cell is meant as chat messages: any list, or text that opens like their JSON."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_SPELT_OUT.match(value)))


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and is_conversation(value) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"its messages are not JSON ({one_line(error)})") from None


def is_message(value: Any) -> bool:
    """Whether a JSON value is meant as a chat message, be it well-formed or not."""
    return bool(with_folded_keys(value).keys() & {"role", "from"})


def checked_messages(messages: Any) -> Messages:
    """Checks each message and keeps its `role` and `content`, in ShareGPT `from` and `value`."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= _MOST_MESSAGES:
        raise InputError(
            f"a conversation is a list of 1 to {_MOST_MESSAGES:,} messages, such as "
            '[{"role": "user", "content": "Hello"}]'
        )
    return [_checked(message, f"message {number}") for number, message in enumerate(messages, 1)]


def with_folded_keys(value: Any) -> dict[str, Any]:
    """A record with its keys case-folded and stripped of spaces. Any other value gives `{}`."""
    items = value.items() if isinstance(value, Mapping) else ()
    return {str(key).strip().casefold(): each for key, each in items}


def _checked(message: Any, name: str) -> dict[str, str]:
    if not isinstance(message, Mapping):
        raise InputError(f"{name} must be an object with a role and its content")
    message = with_folded_keys(message)
    role, content = (
        message.get(x, message.get(y)) for x, y in (("role", "from"), ("content", "value"))
    )
    if str(role).strip().lower() not in _ROLES:
        raise InputError(f"{name} has the role {role!r}, which is none of {', '.join(_ROLES)}")
    if message.get("tool_calls") or message.get("function_call"):
        raise InputError(f"{name} calls a tool, which tformer does not pass to a template")
    if str(message.get("weight")) in ("0", "0.0"):
        raise InputError(f"{name} has the weight 0, but tformer learns every reply")
    if isinstance(content, list) and all(isinstance(x, dict) and "text" in x for x in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise InputError(f"{name} has no text as its content")
    return {"role": _ROLES[str(role).strip().lower()], "content": content}
