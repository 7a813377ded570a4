"""Scores a run, or any model that tformer opens, on the tasks of EleutherAI's `lm-eval`.

    pip install lm-eval
    python examples/lm_eval_adapter.py --model tformer --tasks hellaswag,wikitext \\
      --model_args checkpoint=runs/language_model

The other arguments are those of the `lm-eval` command, and `--model_args` those of `tformer.load`.
Texts are tokenized and cut to the context as in its `hf` back end, so the scores are comparable.
"""

import collections
import json
from typing import Any

import numpy as np
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

import tformer
from tformer.data.batches import UNSCORED, Encoded
from tformer.inference.predicting import predict

Ids = list[int]


@register_model("tformer")
class TformerLM(TemplateLM):
    """A decoder-only model, or an encoder-decoder, whose encoder reads each context."""

    def __init__(
        self, checkpoint: str, batch_size: Any = None, device: Any = None, **options: Any
    ) -> None:
        """JAX chooses the device, and batches are filled by tokens, so those two are not read."""
        super().__init__()
        options.pop("max_batch_size", None)
        self.model = tformer.load(checkpoint, **options)
        config, self.tokens = self.model.config, self.model.tokenizer
        if not config.decoder_layers or config.labels:
            raise tformer.InputError(f"lm-eval needs a model that writes text, unlike {checkpoint}")
        self.backend = "seq2seq" if config.encoder_layers else "causal"

    @property
    def eot_token_id(self) -> int:
        return self.tokens.end_id

    @property
    def prefix_token_id(self) -> int:
        return self.tok_encode("")[0] if self.backend == "seq2seq" else self.tokens.start_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Ids:
        ids = self.tokens.encode(string)
        if add_special_tokens is False:
            return ids
        return (self.tokens.as_source if self.backend == "seq2seq" else self.tokens.as_prompt)(ids)

    def _loglikelihood_tokens(self, requests: list, **_: Any) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would write it."""
        rows = [self._row(context, continuation) for _, context, continuation in requests]
        return [
            (float(each.log_probs.sum()), bool((each.best_tokens[:, 0] == each.targets).all()))
            for each in predict(self.model, rows, count=1)
        ]

    def loglikelihood_rolling(self, requests: list[Instance], **_: Any) -> list[float]:
        """The log-probability of each whole text, which is read in consecutive windows."""
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for pair in get_rolling_token_windows(ids, self.prefix_token_id, self.model.context, 1):
                owners.append(index)
                windows.append((None, *make_disjoint_window(pair)))
        log_probs = [log_prob for log_prob, _ in self._loglikelihood_tokens(windows)]
        return np.bincount(owners, log_probs, len(requests)).tolist()

    def generate_until(self, requests: list[Instance], **_: Any) -> list[str]:
        """Requests with the same settings are decoded together."""
        groups, found = collections.defaultdict(list), dict[int, str]()
        for index, request in enumerate(requests):
            groups[json.dumps(normalize_gen_kwargs(request.args[1], 256))].append(index)
        for settings, indices in groups.items():
            decode = decode_settings(**json.loads(settings))
            prompts = [requests[index].args[0] for index in indices]
            if self.backend == "seq2seq":
                texts = self.model.translate(prompts, prefix="", **decode)
            else:
                room = max(self.model.context - decode["max_new_tokens"], self.model.context // 2)
                texts = self.model.generate([self._end_of(x, room) for x in prompts], **decode)
                # `hf` decodes a continuation alone, for which SentencePiece drops its first space.
                if self.tokens.decode(self.tokens.encode("a a")[-1:]) == "a":
                    texts = [text.removeprefix(" ") for text in texts]
            found |= dict(zip(indices, texts, strict=True))
        return [found[index] for index in range(len(requests))]

    def _row(self, context: Ids, continuation: Ids) -> Encoded:
        """What the model reads and predicts, cut to its context from the left."""
        most = self.model.context
        if self.backend == "seq2seq":
            targets = continuation[-most:]
            return Encoded([self.tokens.start_id, *targets[:-1]], targets, context[-most:])
        targets = [UNSCORED] * len(context[1:]) + continuation
        return Encoded((context + continuation)[:-1][-most:], targets[-most:], [])

    def _end_of(self, prompt: str, count: int) -> str:
        ids = self.tokens.encode(prompt)
        excess = len(self.tokens.as_prompt(ids)) - count
        return self.tokens.decode(ids[excess:]) if excess > 0 else prompt


def decode_settings(
    until: list[str], max_gen_toks: int, do_sample: bool = False, num_beams: int = 1, **others: Any
) -> dict[str, Any]:
    """The fields of `DecodeConfig` for a task's `generation_kwargs`. An unknown one is refused."""
    temperature = others.pop("temperature", 1.0) * do_sample
    limits = {"stop": [*filter(None, until)], "max_new_tokens": max_gen_toks}
    return others | limits | {"beam_size": num_beams, "temperature": temperature}


if __name__ == "__main__":
    cli_evaluate()
