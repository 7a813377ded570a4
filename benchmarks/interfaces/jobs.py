"""The jobs: what each is given, and how tformer, its command and its peer do it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import lora, translation
from benchmarks.interfaces import ours, peers
from benchmarks.interfaces.peers import NEW_TOKENS, Run
from tformer.data.readers.files import read_lines

MINI = "sentence-transformers/all-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BERT, GPT2 = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
T5 = "google-t5/t5-small"


class Job(NamedTuple):
    """`builders` load tformer and its peer, and return functions that take the `arguments`.

    `command` are the arguments of `tformer` that do the same from a shell, if it can.
    """

    builders: list[Callable[[], Callable]]
    arguments: tuple
    command: tuple[str, ...] = ()


def all_jobs(captions_file: str, text_file: str, folder: Path) -> dict[str, Job]:
    """The jobs by name, for a file of sentences and one of running text. Inputs go in `folder`."""
    captions = [*read_lines(captions_file, "utf-8")][:1000]
    text = " ".join(" ".join(read_lines(text_file, "utf-8")).split())
    passages = [text[2000 * at :][: 300 + 137 * at % 700].strip() for at in range(48)]
    masked = [" ".join([*x.split()[:2], "[MASK]", *x.split()[3:]]) for x in captions]
    sources = [f"translate English to German: {caption}" for caption in captions]
    prompts, long = [" ".join(x.split()[:6]) for x in captions[:8]], text[:2400].strip()

    def file(lines: list[str]) -> str:
        path = folder / f"{len([*folder.iterdir()])}.txt"
        path.write_text("\n".join(lines), "utf-8")
        return str(path)

    def both(name: str, *arguments: Any) -> list[Callable]:
        return [functools.partial(getattr(side, name), *arguments) for side in (ours, peers)]

    def together(name: str, model: str, texts: list[str]) -> Job:
        return Job(
            both(name, model), (texts,), (name, f"--checkpoint={model}", f"--input={file(texts)}")
        )

    def singly(builders: list[Callable], *arguments: Any) -> Job:
        return Job([functools.partial(_one_at_a_time, each) for each in builders], arguments)

    def translators(peer: Callable) -> list[Callable]:
        return [functools.partial(each, T5, T5) for each in (translation.ours, peer)]

    def prompted(model: str, prompt: str, chats: bool) -> Job:
        flags = (
            f"--checkpoint={model}",
            f"--prompt={prompt}",
            f"--chat={chats}",
            f"--decode.max_new_tokens={NEW_TOKENS}",
        )
        return Job(both("generate", model, chats), ([prompt],), ("generate", *flags))

    def of_block(path: str) -> Job:
        return Job([functools.partial(ours.block_gradients, path), peers.block_gradients], (128,))

    beams = "--decode.beam_size=4", "--decode.length_penalty=0"
    translating = "translate", f"--checkpoint={T5}", f"--input={file(sources[:64])}", *beams
    evaluating = "evaluate", f"--checkpoint={GPT2}", f"--data.test={file([text[:12_000].strip()])}"
    tuning = {"data.train": text_file, "train.precision": "float32"} | lora.LORA
    return {
        "embed, 1,000 sentences": together("embed", MINI, captions),
        "embed, 48 passages": together("embed", MINI, passages),
        "embed, 100 sentences singly": singly(both("embed", MINI), captions[:100]),
        "classify, 400 sentences": together("classify", SENTIMENT, captions[:400]),
        "classify, 50 sentences singly": singly(both("classify", SENTIMENT), captions[:50]),
        "fill, 200 sentences": Job(both("fill", BERT), (masked[:200],)),
        "score, 200 sentences": together("score", GPT2, captions[:200]),
        "score, 16 passages": together("score", GPT2, passages[:16]),
        "evaluate, 12,000 characters": Job(
            both("score", GPT2), ([text[:12_000].strip()],), evaluating
        ),
        "lm-eval, 200 choices": Job(
            [functools.partial(_choosing, x) for x in both("harness", GPT2)], (captions[:250],)
        ),
        "generate, 8 prompts": Job(both("generate", GPT2), (prompts,)),
        "generate, a prompt of 2,400 characters": prompted(GPT2, long, False),
        "chat, one reply": prompted(lora.MODEL, f"Tell a story that begins: {captions[0]}", True),
        "translate, 8 lines singly": singly(translators(translation.transformers), sources[:8], 4),
        "translate, 64 lines": Job(
            translators(translation.transformers), (sources[:64], 4), translating
        ),
        "translate, 64 lines, against CTranslate2": Job(
            translators(translation.ctranslate2), (sources[:64], 4)
        ),
        "fine-tune, a LoRA step": Job(
            [functools.partial(lora.tformer, tuning), functools.partial(lora.peft, "float32")], ()
        ),
        "prepare a text file": Job(both("prepare", GPT2), (text_file,)),
        "block gradients under jit": of_block("plain"),
        "block gradients under jit, tuned": of_block("tuned"),
    }


def _one_at_a_time(build: Callable[[], Callable]) -> Callable:
    run = build()
    return lambda texts, *others: [run([text], *others)[0] for text in texts]


def _choosing(build: Callable[[], Any]) -> Run:
    """Scores each of four sentences after a fifth, as a multiple-choice task does."""
    from lm_eval.api.instance import Instance

    model = build()

    def run(texts: list[str]) -> list[float]:
        pairs = [(texts[at - at % 5], f" {text}") for at, text in enumerate(texts) if at % 5]
        requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
        return [log_prob for log_prob, _ in model.loglikelihood(requests, disable_tqdm=True)]

    return run
