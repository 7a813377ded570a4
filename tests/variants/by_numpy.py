"""`shakespeare`'s model without Canon layers, and the ideas on it, in NumPy, for one text."""

import numpy as np


def rms(x, scale=1.0):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * scale


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def layer_of(tree, index):
    return {k: layer_of(x, index) if isinstance(x, dict) else x[index] for k, x in tree.items()}


def heads(x):
    return x.reshape(len(x), 2, -1).swapaxes(0, 1)


def rope(x, stretch=None):
    """With a `stretch`, the frequencies are YaRN's, for a model that trained on 128 tokens."""
    half = x.shape[-1] // 2
    theta = 10000.0 ** (-np.arange(half) / half)
    if stretch:
        gamma = np.clip((128 / (2 * np.pi / theta) - 1) / (32 - 1), 0, 1)
        theta = (1 - gamma) * theta / stretch + gamma * theta
    turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * np.outer(range(x.shape[1]), theta))
    return np.concatenate([turned.real, turned.imag], -1) * (0.1 * np.log(stretch or 1) + 1)


def attend(q, k, v, causal=True):
    scores = q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])
    weights = np.exp(scores) * (np.tri(q.shape[1]) if causal else 1)
    return np.concatenate(weights / weights.sum(-1, keepdims=True) @ v, -1)


def attention(own, x, idea, kept):
    if "kernel" in own:  # It shares the keys and values of the block before.
        return attend(rope(heads(x @ own["kernel"][0])), *kept["last"]) @ own["kernel"][1]
    q, k, v = (heads(x @ own[name]["kernel"]) for name in ("query", "key", "value"))
    q, k = (rope(each, 4.0 if idea == "yarn" else None) for each in (q, k))
    kept["last"] = k, v
    if idea == "value_residual":
        first, second = own["variant"]["scale"]
        v = first * kept.setdefault("first", v) + second * v
    context = attend(q, k, v, causal=idea != "masked_diffusion")
    if idea == "gated_attention":
        context = context * sigmoid(x @ own["variant"]["kernel"])
    return context @ own["output"]["kernel"]


def chosen_experts(own, x):
    return np.argsort(-(sigmoid(x @ own["router"]) + own["buffers"]))[:, :2]


def feed_forward(own, x, kept):
    if "router" not in own:
        return np.maximum(x @ own["expand"]["kernel"], 0) ** 2 @ own["contract"]["kernel"]

    def expert(number, token):
        gate, expand, contract = (own[k]["kernel"][number] for k in ("gate", "expand", "contract"))
        return ((token @ gate) * sigmoid(token @ gate) * (token @ expand)) @ contract

    outputs, choices = [], chosen_experts(own, x)
    kept.setdefault("choices", []).append(choices)
    for token, chosen in zip(x, choices, strict=True):
        scores = sigmoid(token @ own["router"])[chosen]
        routed = sum(s * expert(e, token) for s, e in zip(scores, chosen, strict=True))
        outputs.append(expert(-1, token) + routed / scores.sum())
    return np.array(outputs)


def sublayers(blocks, idea, kept):
    """For each sub-layer in turn, its block's parameters and the function of its input."""
    for index in range(len(blocks["feed_forward_norm"]["scale"])):
        own = layer_of({k: x for k, x in blocks.items() if k != "self_attention"}, index)
        mixers, at = blocks["self_attention"], index
        if idea == "kv_sharing":
            mixers, at = mixers[("attention", "reader")[index % 2]], index // 2
        mixer, norms = layer_of(mixers, at), (own["self_attention_norm"], own["feed_forward_norm"])
        yield own, lambda x, p=mixer, n=norms: attention(p, rms(x, n[0]["scale"]), idea, kept)
        yield (
            own,
            lambda x, p=own, n=norms: feed_forward(p["feed_forward"], rms(x, n[1]["scale"]), kept),
        )


def stack(params, x, idea="", loops=2, kept=None):
    steps = list(sublayers(params["blocks"], idea, {} if kept is None else kept))
    if idea == "hyper_connections":
        hidden = np.stack([x] * 4)
        for k, (own, function) in enumerate(steps):
            moved = own["variant"]["bias"][k % 2]
            a_m, b, a_r = np.eye(4)[k % 4] + moved[0], 1 + moved[1], np.eye(4) + moved[2:].T
            output = function(np.tensordot(a_m, hidden, 1))
            hidden = np.multiply.outer(b, output) + np.tensordot(a_r.T, hidden, 1)
        return rms(hidden.sum(0), params["final_norm"]["scale"])
    state = 0
    for _ in range(loops if idea == "looped" else 1):
        state = state + x
        for _, function in steps:
            state = state + function(state)
    return rms(state, params["final_norm"]["scale"])


def hidden_states(params, ids, idea="", **how):
    table = params["embedding"]["tokens"]
    own = params["encoder" if idea == "masked_diffusion" else "decoder"]
    return stack(own, table[ids] * table.shape[1] ** 0.5, idea, **how)


def logits(params, ids, idea="", **how):
    return hidden_states(params, ids, idea, **how) @ params["embedding"]["tokens"].T


def losses(logits, targets):
    return -log_softmax(logits)[np.arange(len(targets)), targets]
