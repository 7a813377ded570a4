"""Reads the `config.json` of an earlier format as one of today's.

What an old run needs in order to go on with its own rows and optimizer state becomes ordinary
values, whose source in the record is "older format". A resume and a branch keep those values, and a
repeat or a new trial does not. The file itself changes only when the run trains on or is scored.
"""

from typing import Any

Record = dict[str, Any]


def upgraded(record: Record) -> Record:
    """The record with the values and keys that its format lacked."""
    version = record["format_version"]
    record = _from_format_1(record) if version == 1 else record
    return _from_format_2(record) if version <= 2 else record


def _from_format_1(record: Record) -> Record:
    data, train, decode = (record.get(name, {}) for name in ("data", "train", "decode"))
    if decode.get("max_source_tokens") == 256:  # That was the default, which is now to be unset.
        decode = decode | {"max_source_tokens": None}
    # The lengths of the pairs were not recorded, but none was longer than a row.
    length = data.get("max_length", 128)
    lengths = {
        "source": data.get("context") or length,
        "sentences": None if train.get("init_from") else 1,
        "ratio": 1.0,
        "extra": max(50, length),
    }
    stage = {"start": 0, "values": {}, "versions": record.get("versions", {})}
    return record | {"began_in_format": 1, "decode": decode, "lengths": lengths, "stages": [stage]}


def _from_format_2(record: Record) -> Record:
    """Sets each newer field to the value for what the run did, if that can make a difference."""
    model, train, own = (record.get(name, {}) for name in ("model", "train", "own_code"))
    values: dict[str, Any] = {"data.ignore": ["*"]}
    if model.get("labels") or model.get("output_transform") or own:
        values["optimizer.adam_parts"] = []
    if "task" in (own or ()):
        values["train.valid_loss"] = "cross_entropy"
    if train.get("lora_rank"):
        values["train.lora_chat_tokens"] = False
    if record.get("began_in_format") == 1:  # Format 2 kept that format's rules under this key.
        values |= {
            "data.reader_version": 1,
            "data.keep_overlap": True,
            "data.verbatim": True,
            "data.max_length": record.get("data", {}).get("max_length", 128),
            "tokenizer.lossy": True,
            "optimizer.literal_names": bool(own),
            "train.valid_mask_rate": train.get("mask_rate", 0.15),
        }
    record = {key: x for key, x in record.items() if key != "began_in_format"}
    record["suggested"] = [name for name in record.get("suggested", ()) if name not in values]
    for name, value in values.items():
        section, key = name.split(".")
        record[section] = record.get(section, {}) | {key: value}
    # Its definitions were gathered in another way, so they can only be looked for in today's files.
    for code in (stage["code"] for stage in record.get("stages", ()) if "code" in stage):
        code["excerpts"] = code.pop("definitions", {})
    return record | {"format_version": 3, "sources": dict.fromkeys(values, "older format")}
