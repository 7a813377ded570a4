"""The examples of a split, read as a stream from whatever holds them."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from tformer.config.sections import DataConfig
from tformer.data.cache import cached_json, file_fingerprint, fingerprint
from tformer.data.normalizing import folded, normalized
from tformer.data.number_words import number_pairs
from tformer.data.readers import locate
from tformer.data.readers.columns import Columns, Example, UnnamedColumnError
from tformer.data.readers.conversations import (
    Conversation,
    prompts_in,
    without_further_fields,
)
from tformer.data.readers.documents import read_documents
from tformer.data.readers.files import COMPRESSIONS, read_lines, warn_once, zip_lines
from tformer.data.readers.hub import HubSplit
from tformer.data.readers.id_files import ID_FORMATS, MappedIds, map_ids
from tformer.data.readers.json_files import read_json
from tformer.data.readers.records import read_parquet
from tformer.data.readers.tables import read_table
from tformer.data.readers.tmx import read_tmx
from tformer.data.readers.workbooks import read_workbook
from tformer.errors import ConfigError, InputError

_MOST_SEQUELS = 10  # A first message that goes on in more ways, like "Hi", tells no chat apart.
# In a row of ids, a stretch that carries no loss. A single id, such as a start token, is no prompt.
_MASKED_PROMPT = re.compile(r"~\d+(?: ~\d+)+")

_GENERATED = {f"numbers:{split}": split for split in ("train", "valid", "test")}
_FORMATS = {
    **{f".{name}": name for name in ("tsv", "csv", "json", "parquet", "tmx", "npy", "bin")},
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "xlsx"),
    **{".tab": "tsv", ".jsonl": "json", ".ndjson": "json", ".pq": "parquet"},
}
_UNSUPPORTED = (
    ".pdf",
    ".doc",
    ".docx",
    ".odt",
    ".epub",
    ".mobi",
    ".zip",
    ".tar",
    ".tgz",
    ".7z",
    ".rar",
    ".npz",
)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A stream of examples, which each call of `examples()` reads from the start.

    `fingerprint` covers the files' bytes and the choice of examples. `reading` lists the settings
    under which the same bytes may still give other text. `overlap` counts, by split, the examples
    and passages that are left out of training text because that split has them too.

    The examples of a `running` corpus are consecutive parts of one long text. Those of one that
    `holds_chat` are messages as JSON. A corpus that `holds_ids` is tokenized already: either each
    example is a row's ids written as text, or it has no examples and its ids are `mapped`.
    """

    name: str
    fingerprint: str
    examples: Callable[[], Iterable[Example]]
    running: bool = False
    overlap: Mapping[str, int] = dataclasses.field(default_factory=dict, compare=False)
    reading: tuple = ()
    files: tuple[Path, ...] = ()
    holds_ids: bool = False
    holds_chat: bool = False
    labelled: bool = False
    mapped: MappedIds | None = None

    def texts(self, example: Example) -> Example:
        """An example without its label, or without the further fields of its messages."""
        if self.holds_chat:
            return (without_further_fields(example[0]),)
        return example[:-1] if self.labelled else example

    def prompts(self, example: Example) -> tuple[list[str], list[str]]:
        """What the model is given in an example: any system prompts, and each turn's prompt.

        Only a conversation and a row of ids that opens with a masked prompt have turns. Any other
        example has one prompt, which is its source or its only text.
        """
        if self.holds_chat and example[0]:
            return prompts_in(example[0])
        if self.holds_ids and _MASKED_PROMPT.match(example[0]):
            return [], _MASKED_PROMPT.findall(example[0])
        return [], [example[0]]

    def keys(self, example: Example) -> list[str]:
        """The texts by which an example is known again, as a rule only its first prompt.

        Where there can be turns, a second key has the system prompts and the second prompt too.
        """
        systems, (first, *later) = self.prompts(example)
        if first == example[0]:
            return [folded(first)]
        around = folded("\0".join([*systems, *later[:1]]))
        return [folded(first), f"{folded(first)}\0{around}"]

    def key(self, example: Example) -> str:
        """The text by which an example is held out and left out of training.

        It is the first of its `keys`, or the second if many examples open with the same prompt.
        """
        first, *longer = self.keys(example)
        return longer[0] if longer and first in self._common_openings else first

    @functools.cached_property
    def _common_openings(self) -> set[str]:
        def search() -> list[str]:
            rows = filter(is_complete, head(self.examples(), 50_000_000))
            counts = collections.Counter(first for first, _ in {(*self.keys(x),) for x in rows})
            return [first for first, count in counts.items() if count > _MOST_SEQUELS]

        return set(cached_json("openings", self.cache_key, search))

    @property
    def has_turns(self) -> bool:
        """Whether one text may hold both prompts and replies: as messages, or as masked ids."""
        return self.holds_chat or self.holds_ids

    def is_document(self, example: Example) -> bool:
        """Whether the example is a lone text, of which a part can be left out."""
        return not (len(example) > 1 or self.has_turns)

    @property
    def cache_key(self) -> str:
        """A fingerprint that changes whenever the examples may have changed."""
        return fingerprint(self.fingerprint, self.reading)

    def cached(self) -> "Corpus":
        """This corpus, served from the cache after its first reading.

        That suits a small corpus that is slow to read, such as a validation set on the hub.
        """
        key = self.cache_key
        return dataclasses.replace(
            self,
            examples=lambda: map(tuple, cached_json("splits", key, lambda: [*self.examples()])),
        )


def is_complete(example: Example) -> bool:
    """Whether none of an example's cells is blank."""
    return all(map(str.strip, example))


def is_huge(example: Example) -> bool:
    """Whether an example is a pair with a side of over a million characters, which fits no row."""
    return len(example) > 1 and max(map(len, example)) > 1_000_000


def head(examples: Iterable[Example], characters: int) -> Iterator[Example]:
    """The first examples, up to the one with which they reach that many characters."""
    for example in examples:
        yield example
        if (characters := characters - sum(map(len, example))) <= 0:
            return


def open_corpus(
    config: DataConfig,
    split: str,
    sides: int,
    normalizes: bool = False,
    labelled: bool = False,
    is_input: bool = False,
) -> Corpus:
    """Opens what `data.train`, `data.valid` or `data.test` names.

    An example has `sides` texts, one or two, and then a label if `labelled`. Of a model's input,
    every row is read, even one that would carry no loss.
    """
    if not getattr(config, split):
        raise ConfigError(f"data.{split} is empty: name your text with --data.{split}=FILE")
    columns = Columns.of(config, sides, labelled)
    columns = dataclasses.replace(columns, ignored=None) if is_input else columns
    whole = _open_joined(config, split, columns)
    if not columns.names and config.reader_version > 1 and (name := _implied_column(whole, config)):
        columns = dataclasses.replace(columns, names=(name,) * sides)
        whole = _open(config, split, columns)
    if (holds_ids := whole.holds_ids or columns.are_ids) and columns.count > 1:
        raise ConfigError(
            f"{whole.name} holds token ids, which train a model with one stack, and without "
            "prompts or labels: give those as text"
        )
    holds_chat = bool(columns.conversation) and config.reader_version > 1 and _holds_chat(whole)
    if split != "train" and whole.name.startswith("hf:"):
        whole = whole.cached()
    most = config.max_rows if split == "train" else None
    if whole.mapped:
        mapped, key = (
            whole.mapped.between(0, most or len(whole.mapped)),
            fingerprint(whole.fingerprint, most),
        )
        return dataclasses.replace(whole, fingerprint=key, mapped=mapped)

    def examples() -> Iterator[Example]:
        has_text = False
        first: Callable = _first_lines if whole.running and most else itertools.islice
        for example in first(whole.examples(), most):
            example = tuple(map(normalized, example)) if normalizes else example
            has_text = has_text or is_complete(example)
            yield example
        if not has_text:
            lack = "no text" if sides == 1 else "no row with text on both sides"
            lack = "no row with both text and a label" if labelled else lack
            raise InputError(
                f"{whole.name} has {lack}. If a field such as train, weight or label turns each "
                "row off, and means something else, name it with --data.ignore"
                if columns.names and columns.ignored is not None
                else f"{whole.name} has {lack}"
            )

    key, reading = (
        fingerprint(whole.fingerprint, sides, most),
        (config.reader_version, normalizes, config.format, columns.ignored),
    )
    return dataclasses.replace(
        whole,
        fingerprint=key,
        examples=examples,
        reading=reading,
        holds_ids=holds_ids,
        holds_chat=holds_chat,
        labelled=labelled,
    )


def _open_joined(config: DataConfig, split: str, columns: Columns) -> Corpus:
    """Opens a split, and reads a name such as A+B as two joined columns, unless one has it."""
    groups = [name.split("+") if all(name.split("+")) else [name] for name in columns.names]
    names = tuple(itertools.chain(*groups))
    try:
        literal = _open(config, split, columns)
        if names != columns.names:
            next(iter(literal.examples()), None)
        return literal
    except InputError:
        if names == columns.names:
            raise
    apart = _open(config, split, dataclasses.replace(columns, count=len(names), names=names))

    def examples() -> Iterator[Example]:
        for cells in map(iter, apart.examples()):
            parts = ([*itertools.islice(cells, len(group))] for group in groups)
            yield tuple("\n\n".join(filter(str.strip, each)) for each in parts)

    return dataclasses.replace(
        apart, fingerprint=fingerprint(apart.fingerprint, groups), examples=examples
    )


def _implied_column(corpus: Corpus, config: DataConfig) -> str:
    """The column of token ids or of messages in records that have no column of text, or else ""."""

    def look() -> str:
        try:
            next(iter(corpus.examples()), None)
        except UnnamedColumnError as error:
            return error.column
        return ""

    key = fingerprint(corpus.cache_key, "unnamed")
    return cached_json("columns", key, look) if _has_records(corpus, config) else ""


def _holds_chat(corpus: Corpus) -> bool:
    """Whether the reader took the corpus's column for conversations."""

    def look() -> bool:
        return isinstance(next(filter(is_complete, corpus.examples()), [""])[0], Conversation)

    return cached_json("columns", fingerprint(corpus.cache_key, "chat"), look)


def _has_records(corpus: Corpus, config: DataConfig) -> bool:
    formats = {format_of(path, config) for path in corpus.files}
    return corpus.name.startswith("hf:") or bool(formats & {"json", "parquet"})


def _first_lines(stretches: Iterable[Example], count: int) -> Iterator[Example]:
    """The first `count` lines of a running text that comes in parts."""
    for (text,) in stretches:
        *lines, rest = text.split("\n", count)
        if (count := count - len(lines)) == 0:
            yield (text.removesuffix(rest),)
            return
        yield (text,)


def _open(config: DataConfig, split: str, columns: Columns) -> Corpus:
    """A split's corpus from the generated number words, a Hugging Face data set, or files."""
    name = getattr(config, split)
    if name in _GENERATED:
        pairs = number_pairs(_GENERATED[name])
        indices = columns.find(["en", "nl"], name)
        rows = [tuple(pair[index] for index in indices) for pair in pairs]
        return Corpus(name, fingerprint(rows), lambda: rows)
    if name.startswith("hf:"):
        hub = HubSplit.parse(name, config).at_commit(config)
        key = fingerprint(hub.identity(), columns.names, columns.count)
        return Corpus(name, key, lambda: hub.examples(columns), reading=(columns.ignored,))
    return _open_files(config, split, columns)


def _open_files(config: DataConfig, split: str, columns: Columns) -> Corpus:
    """A split's corpus from line-aligned files, arrays of token ids, or files of other formats."""
    name = getattr(config, split)
    names = locate.names_in(config, name) or [name]
    if any(each.startswith("hf:") for each in names):
        raise ConfigError(f"data.{split} may name several files, but an hf: data set only alone")
    aligned = [locate.aligned_files(config, each, columns.names) for each in names]
    if all(aligned):
        paths = list(itertools.chain(*aligned))
        return Corpus(
            " + ".join(map(str, paths)) if not config.checksums else name,
            fingerprint([*map(file_fingerprint, paths)], config.encoding),
            lambda: (x for each in aligned for x in _read_aligned(each, config.encoding)),
            files=tuple(paths),
        )
    if any(aligned):
        prefix = next(itertools.compress(names, aligned))
        other = next(each for each, found in zip(names, aligned, strict=True) if not found)
        raise InputError(
            f"in data.{split}, {prefix} is the prefix of line-aligned files and {other} is not: "
            "the names must be of one kind"
        )
    found = [path for each in names for path in locate.files(config, split, each, columns.names)]
    for path in itertools.filterfalse(locate.holds_text, found):
        warn_once(f"Passing over {path}, which is no text")
    known = found if config.reader_version == 1 else list(filter(locate.holds_text, found))
    kinds = {path: format_of(path, config) for path in known}
    contents = [(file_fingerprint(path), kind) for path, kind in kinds.items()]
    key = fingerprint(contents, columns.names, config.encoding, config.delimiter, config.documents)
    formats = {path: kind for path, kind in kinds.items() if locate.holds_text(path)}
    if arrays := [path for path, kind in formats.items() if kind in ID_FORMATS]:
        if others := [path for path in formats if path not in arrays]:
            raise InputError(
                f"in data.{split}, {arrays[0]} holds token ids and {others[0]} does not: name one "
                "kind, or make each a source of its own with data.weights"
            )
        shown = str(arrays[0]) if len(arrays) == 1 and not config.checksums else name
        return Corpus(
            shown,
            fingerprint(contents),
            tuple,
            files=tuple(arrays),
            holds_ids=True,
            mapped=map_ids(formats),
        )
    plain = columns == Columns(1, ()) and set(formats.values()) == {"text"}

    def examples() -> Iterator[Example]:
        chosen: list[str] = []
        for path, kind in formats.items():
            yield from _read(path, kind, columns, config, chosen)

    return Corpus(
        str(next(iter(formats))) if len(formats) == 1 and not config.checksums else name,
        key,
        examples,
        running=plain and config.documents == "files",
        files=tuple(formats),
    )


def format_of(path: Path, config: DataConfig) -> str:
    """A file's format: `data.format`, or if that is auto, the one that its extension stands for."""
    if config.format != "auto":
        return config.format
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
    if config.reader_version == 1 and (
        suffix in _UNSUPPORTED or _FORMATS.get(suffix) in ("tmx", "xlsx", *ID_FORMATS)
    ):
        return "text"
    if suffix in _UNSUPPORTED:
        raise InputError(f"cannot read {path}: unpack it or save it as text, or leave it out")
    return _FORMATS.get(suffix, "text")


def _read_aligned(paths: list[Path], encoding: str) -> Iterable[Example]:
    if len(paths) > 2:
        raise InputError(f"pairs with labels must be in a table, not in files like {paths[0]}")
    if len(paths) == 2:
        return zip_lines(paths[0], paths[1], encoding, corpus=True)
    return zip(read_lines(paths[0], encoding, corpus=True))


def _read(
    path: Path, kind: str, columns: Columns, config: DataConfig, chosen: list[str]
) -> Iterable[Example]:
    if kind == "parquet":
        return read_parquet(path, columns, chosen)
    if kind == "xlsx":
        return read_workbook(path, columns)
    if kind == "tmx":
        return read_tmx(path, columns, chosen)
    if kind == "json":
        return read_json(path, columns, config.encoding, chosen)
    if kind != "text" or columns != Columns(1, ()):
        return read_table(path, kind, columns, config)
    if config.documents == "lines":
        return _read_aligned([path], config.encoding)
    return zip(read_documents(path, config.encoding))
