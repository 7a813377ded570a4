"""Reads the text of a program that XLA has compiled: its instructions, and what they send."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)")
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


class Instruction(NamedTuple):
    """One line of a computation: `%name = result kind(operands), attributes`."""

    name: str
    result: str
    kind: str
    operands: list["Instruction"]
    attributes: str
    called: list["Instruction"]  # The body of a fusion, a loop or a call.

    @property
    def arrays(self) -> list[tuple[str, tuple[int, ...]]]:
        """The element type and the shape of each array in its result."""
        found = _ARRAY.findall(self.result)
        return [(dtype, tuple(map(int, re.findall(r"\d+", shape)))) for dtype, shape in found]

    @property
    def size(self) -> int:
        """The bytes of its result."""
        bits = (re.findall(r"\d+", dtype + " 8")[0] for dtype, _ in self.arrays)
        return sum(int(n) * math.prod(x[1]) for n, x in zip(bits, self.arrays, strict=True)) // 8

    @property
    def collective(self) -> str | None:
        """Its kind if it starts a collective, such as "all-gather"."""
        kind = self.kind.removesuffix("-start").removeprefix("ragged-")
        return kind if kind in _COLLECTIVES else None

    @property
    def sent(self) -> int:
        """The bytes of a collective's whole array. An all-reduce moves them twice."""
        read = sum(each.size for each in self.operands)
        if self.collective == "all-gather":  # One that only starts also returns its operands.
            return self.size - read * self.kind.endswith("-start")
        return 2 * read if self.collective == "all-reduce" else read


def executed(text: str) -> Iterator[tuple[Instruction, int]]:
    """Each instruction that a program runs, and how often. A loop of unknown length counts once."""

    def within(body: list[Instruction], times: int) -> Iterator[tuple[Instruction, int]]:
        for each in body:
            if each.kind == "fusion" or not each.called or each.kind.endswith("-done"):
                yield each, times
                continue
            trips = re.search(r'known_trip_count":{"n":"(\d+)', each.attributes)
            yield from within(each.called, times * int(trips[1] if trips else 1))

    return within(_entry(text), 1)


def collective_bytes(text: str) -> dict[str, int]:
    """The bytes that one run of a program sends, by the kind of collective."""
    sent = collections.Counter[str]()
    for instruction, times in executed(text):
        if instruction.collective:
            sent[instruction.collective] += times * instruction.sent
    return dict(sent)


def _entry(text: str) -> list[Instruction]:
    """The main computation. XLA prints each instruction and computation before any that uses it."""
    bodies, known = dict[str, list[Instruction]](), dict[str, Instruction]()
    for line in text.splitlines():
        if heading := re.match(r"(ENTRY |%\S+).*{$", line):
            body = bodies[heading[1].strip("% ")] = []
        elif parts := _INSTRUCTION.match(line):
            name, result, kind, operands, attributes = parts.groups()
            callee = re.search(r"(?:body|calls)=%([^\s,]+)", attributes)
            callee = re.search(r"to_apply=%([^\s,]+)", attributes) if kind == "call" else callee
            read = [known[each] for each in re.findall(r"%([^\s,]+)", operands)]
            called = bodies[callee[1]] if callee else []
            known[name] = Instruction(name, result, kind, read, attributes, called)
            body.append(known[name])
    return bodies["ENTRY"]
