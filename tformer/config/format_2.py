"""Reads a `config.json` of format 1 or 2 as one of format 3.

Format 3 has fields whose defaults train otherwise than earlier versions did. An earlier run gets
the value that stands for what it did, and keeps that wherever the user has not chosen another.
"""

from typing import Any

FORMER_VALUES = {"data.ignore": ("*",), "optimizer.adam_parts": (), "train.lora_chat_tokens": False}


def with_former_values(record: dict[str, Any]) -> dict[str, Any]:
    """The record with those of `FORMER_VALUES` that can make a difference to its run."""
    model, train = record.get("model", {}), record.get("train", {})
    has_head = model.get("labels") or model.get("output_transform") or record.get("own_code")
    matters = {
        "data.ignore": True,
        "optimizer.adam_parts": has_head,
        "train.lora_chat_tokens": train.get("lora_rank"),
    }
    for name in filter(matters.get, FORMER_VALUES):
        section, key = name.split(".")
        record = record | {section: {key: FORMER_VALUES[name]} | record.get(section, {})}
    return record
