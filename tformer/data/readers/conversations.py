"""Checks chat messages from a record or a caller, and gives them one form.

A message has its `role` and `content`, and any further fields that are for the chat template. A
reply that carries no loss has `"train": false`.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from tformer.data.readers.columns import CONVERSATIONS, IDS, Columns
from tformer.data.readers.fields import (
    is_switched_off,
    unknown_fields,
    unread_error,
    with_folded_keys,
)
from tformer.errors import InputError, one_line

Messages = list[dict[str, Any]]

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
    def of_record(record: Any, column: str, location: str, ignored: Collection[str]) -> str:
        """The checked messages in a record's `column`, after the prompt in any `system` column.

        The result is blank if the column is, or if no reply carries loss.
        """
        try:
            record, column = with_folded_keys(record), column.strip().casefold()
            if record.get(column) is None:
                raise InputError(f"there is no {column!r}")
            if isinstance(record[column], str) and not record[column].strip():
                return ""
            if record.get("tools") not in (None, "", [], "[]") and "tools" not in ignored:
                raise InputError("it has tools, which tformer does not pass to a template")
            messages = checked_messages(_parsed(record.pop(column)))
            if record.get("system") and messages[0]["role"] != "system" and "system" not in ignored:
                messages[:0] = checked_messages([{"role": "system", "content": record["system"]}])
            if not any(message["role"] == "assistant" for message in messages[1:]):
                raise InputError("the conversation has no reply of the assistant's to learn")
            said = [message["content"] for message in messages]
            if names := [x for x in unknown_fields(record, ignored) if record[x] not in said]:
                raise unread_error("it", names)
        except InputError as error:
            raise InputError(f"{location}: {error}") from None
        messages = [_to_learn(message, ignored) for message in messages]
        if is_switched_off(record, ignored) or not learned_turns(messages):
            return ""
        cell = Conversation(json.dumps(messages, ensure_ascii=False, default=str))
        cell.location = location
        return cell


def learned_turns(messages: Messages) -> list[int]:
    """The indices of the replies that carry loss."""
    replies = (at for at, x in enumerate(messages) if at and x["role"] == "assistant")
    return [at for at in replies if messages[at].get("train", True)]


def prompts_in(cell: str) -> tuple[list[str], list[str]]:
    """The system prompts and the user's messages in a conversation, which a cell holds as JSON."""
    messages = json.loads(cell)
    asked = [x["content"] for x in messages if x["role"] == "user"] or [messages[0]["content"]]
    systems = [x["content"] for x in messages if x["role"] in ("system", "developer")]
    return systems, asked


def without_further_fields(cell: str) -> str:
    """A conversation with only the role and the content of each message."""
    messages = [{"role": x["role"], "content": x["content"]} for x in json.loads(cell or "[]")]
    return json.dumps(messages, ensure_ascii=False)


def _to_learn(message: dict[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    """A message without its harmless fields, and with `train` for whatever turns its loss off."""
    kept = {"role", "content", *unknown_fields(message, ignored)}
    is_off = is_switched_off(message, ignored)
    return {x: message[x] for x in message if x in kept} | ({"train": False} if is_off else {})


def chat_column(record: Any, columns: Columns) -> str | None:
    """The field of a record that holds the chat messages to read, well-formed or not, if any.

    It is the one of `CONVERSATIONS` that the user named. If they named no column, it is any of
    those in a record that has neither `text` nor token ids.
    """

    def holds_messages(name: str) -> bool:
        if isinstance(value := fields.get(name), list):
            return any(with_folded_keys(item).keys() & {"role", "from"} for item in value)
        return isinstance(value, str) and bool(_SPELT_OUT.match(value))

    fields = with_folded_keys(record)
    if columns.count > 1 or (not columns.names and fields.keys() & {"text", IDS}):
        return None
    names = (x for x in CONVERSATIONS if not columns.names or x == columns.conversation)
    return next(filter(holds_messages, names), None)


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and _SPELT_OUT.match(value) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"its messages are not JSON ({one_line(error)})") from None


def checked_messages(messages: Any) -> Messages:
    """Checks each message. ShareGPT's `from` and `value` become its `role` and `content`."""
    if not isinstance(messages, list | tuple) or not 0 < len(messages) <= _MOST_MESSAGES:
        raise InputError(
            f"a conversation is a list of 1 to {_MOST_MESSAGES:,} messages, such as "
            '[{"role": "user", "content": "Hello"}]'
        )
    return [_checked(message, f"message {number}") for number, message in enumerate(messages, 1)]


def _is_text(part: Any) -> bool:
    """Whether a part of a message's content is text, and says nothing more about itself."""
    filled = {x for x, value in with_folded_keys(part).items() if value not in (None, [], {})}
    return filled - {"type"} == {"text"} and "text" in part


def _checked(message: Any, name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InputError(f"{name} must be an object with a role and its content")
    message = with_folded_keys(message)
    role, content = (
        message.pop(x, message.pop(y, None)) for x, y in (("role", "from"), ("content", "value"))
    )
    if str(role).strip().lower() not in _ROLES:
        raise InputError(f"{name} has the role {role!r}, which is none of {', '.join(_ROLES)}")
    if message.get("tool_calls") or message.get("function_call"):
        raise InputError(f"{name} calls a tool, which tformer does not pass to a template")
    if isinstance(content, list) and all(map(_is_text, content)):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise InputError(f"{name} has no text as its content, or a part with more than text")
    return {"role": _ROLES[str(role).strip().lower()], "content": content} | message
