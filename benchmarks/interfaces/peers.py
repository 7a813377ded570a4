"""Each job as a practised user of PyTorch writes it: in float32, with batches sorted by length.

A builder loads its model, and returns a function from the job's texts to their results.
"""

from collections.abc import Callable, Iterator
from typing import Any

Run = Callable[[list[str]], Any]
NEW_TOKENS = 32
_BATCH_TOKENS = 1024


def _loaded(kind: str, name: str, **tokenizing: Any) -> tuple[Any, Any]:
    import torch
    import transformers

    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **tokenizing)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return getattr(transformers, kind).from_pretrained(name, dtype="float32").eval(), tokenizer


def _batches(rows: list[list[int]]) -> Iterator[list[int]]:
    """The rows' indices, in batches of like lengths."""
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    while order:
        size = max(1, _BATCH_TOKENS // len(rows[order[0]]))
        yield order[:size]
        order = order[size:]


def _by_length(tokenizer: Any, rows: list[list[int]], compute: Callable[[Any], Any]) -> list:
    """What `compute` gives for each row of each padded batch, in the rows' own order."""
    found = dict[int, Any]()
    for chosen in _batches(rows):
        batch = tokenizer.pad({"input_ids": [rows[x] for x in chosen]}, return_tensors="pt")
        found |= zip(chosen, compute(batch), strict=True)
    return [found[index] for index in range(len(rows))]


def embed(name: str) -> Run:
    """`sentence-transformers`, which sorts by length itself."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu").encode


def classify(name: str) -> Run:
    """Each text's best label."""
    model, tokenizer = _loaded("AutoModelForSequenceClassification", name)

    def best(batch: Any) -> list[str]:
        return [model.config.id2label[x] for x in model(**batch).logits.argmax(-1).tolist()]

    return lambda texts: _by_length(tokenizer, tokenizer(texts)["input_ids"], best)


def fill(name: str) -> Run:
    """The probability of the best token for each text's one mask."""
    model, tokenizer = _loaded("AutoModelForMaskedLM", name)

    def best(batch: Any) -> list[float]:
        logits = model(**batch).logits[batch["input_ids"] == tokenizer.mask_token_id]
        return list(logits.softmax(-1).topk(5).values[:, 0].tolist())

    return lambda texts: _by_length(tokenizer, tokenizer(texts)["input_ids"], best)


def score(name: str) -> Run:
    """Each text's log-probability after the start token, in windows of the model's context."""
    import torch

    model, tokenizer = _loaded("AutoModelForCausalLM", name)
    context = model.config.max_position_embeddings

    def log_probs(batch: Any) -> list[float]:
        ids, is_real = batch["input_ids"], batch["attention_mask"][:, 1:]
        logits = model(ids[:, :-1], use_cache=False).logits.flatten(0, 1)
        losses = torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="none")
        return list((-losses.view_as(is_real) * is_real).sum(-1).tolist())

    def run(texts: list[str]) -> list[float]:
        rows = [[tokenizer.bos_token_id, *ids] for ids in tokenizer(texts)["input_ids"]]
        parts = [[x[at : at + context + 1] for at in range(0, len(x) - 1, context)] for x in rows]
        found = iter(_by_length(tokenizer, [row for own in parts for row in own], log_probs))
        return [sum(next(found) for _ in own) for own in parts]

    return run


def generate(name: str, chats: bool = False) -> Run:
    """Each prompt's greedy continuation, or the reply to it."""
    model, tokenizer = _loaded("AutoModelForCausalLM", name, padding_side="left")
    how = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.pad_token_id}

    def as_chat(text: str) -> str:
        messages = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def run(texts: list[str]) -> list[str]:
        batch = tokenizer(
            [*map(as_chat, texts)] if chats else texts, padding=True, return_tensors="pt"
        )
        ids = model.generate(**batch, **how)[:, batch["input_ids"].shape[1] :]
        return list(tokenizer.batch_decode(ids, skip_special_tokens=True))

    return run


def harness(name: str) -> Any:
    """`lm-eval`'s own back end."""
    from lm_eval.models.huggingface import HFLM

    return HFLM(name, device="cpu", dtype="float32", batch_size=32)


def block_gradients() -> Callable[[int], None]:
    """The gradients of the paper's block, for eight rows of some length."""
    import torch

    block = torch.nn.TransformerEncoderLayer(512, 8, 2048, dropout=0.0, batch_first=True)

    def run(length: int) -> None:
        block.zero_grad()
        block(torch.ones(8, length, 512, requires_grad=True)).square().sum().backward()

    return run


def prepare(name: str) -> Callable[[str], None]:
    """A file's lines as cached token ids, by `datasets` as in the examples of `transformers`."""
    import tempfile

    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(name)

    def tokenized(rows: Any) -> dict[str, Any]:
        return {"ids": tokenizer(rows["text"], return_attention_mask=False)["input_ids"]}

    def run(path: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            lines: Any = datasets.Dataset.from_text(path, cache_dir=folder)
            lines.map(tokenized, batched=True, remove_columns="text")

    return run
