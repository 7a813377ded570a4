"""RoPE's settings, as the configs of several families spell them."""

from tformer.config.model import ModelConfig
from tformer.interop.family import Values, unsupported


def read_rotary(keys: Values, base: float = 10000.0, fraction: float | None = None) -> Values:
    """The fields for RoPE, with `base` and `fraction` as the family's defaults.

    A family without a `fraction` rotates whole heads.
    """
    key = "rope_scaling" if keys.get("rope_scaling") else "rope_parameters"
    rope = keys.get(key) or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in (known := ["default", "linear", "llama3"]):
        raise unsupported(f"{key}.rope_type", kind, known)
    if (share := rope.get("partial_rotary_factor", fraction or 1)) != 1 and not fraction:
        raise unsupported(f"{key}.partial_rotary_factor", share, [1])
    ends = ("high_freq_factor", "low_freq_factor") if kind == "llama3" else ()
    return {
        "rotary_base": rope.get("rope_theta", base),
        "rotary_fraction": share,
        "rotary_stretch": 1 if kind == "default" else rope["factor"],
        "rotary_ramp": [rope["original_max_position_embeddings"] / rope[end] for end in ends],
    }


def write_scaling(config: ModelConfig) -> Values:
    """The key `rope_scaling`, if the config stretches RoPE."""
    rope: Values = {"rope_type": "linear", "factor": config.rotary_stretch}
    if config.rotary_ramp:
        short, long = config.rotary_ramp
        length = round(long)
        rope |= {"rope_type": "llama3", "original_max_position_embeddings": length}
        rope |= {"low_freq_factor": length / long, "high_freq_factor": length / short}
    return {} if config.rotary_stretch == 1 else {"rope_scaling": rope}
