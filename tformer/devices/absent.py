"""Compiles for GPUs that are not here. XLA's compiler needs their description, and no driver."""

import importlib.util
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh
from jaxtyping import Array

from tformer.devices.gpus import Gpu
from tformer.devices.mesh import mesh_of
from tformer.errors import ConfigError

# By compute capability: a multiprocessor's shared memory in KiB, and its threads.
_OF_CORE = {7.0: (96, 2048), 7.5: (64, 1024), 8.0: (164, 2048), 9.0: (228, 2048), 10.0: (228, 2048)}
_OF_OTHER_CORES = 100, 1536
_CUDNN = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"


def absent_mesh(gpu: Gpu, shape: tuple[int, int, int]) -> Mesh:
    """A mesh of such GPUs, for which programs can be compiled but not run."""
    if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
        raise ConfigError(
            "compiling for a GPU needs JAX's CUDA compiler, about 600 MB: pip install --no-deps "
            f"jax-cuda12-pjrt=={jax.__version__} jax-cuda12-plugin=={jax.__version__} "
            "nvidia-cuda-nvcc-cu12"
        )
    jax.devices()  # Only this loads the plugin.
    described = {"target_config": _description(gpu), "topology": f"1x1x{np.prod(shape)}"}
    return mesh_of(topologies.get_topology_desc(gpu.kind, "cuda", **described).devices, shape)


def compile_for_gpu(jitted: Callable[[], Any], arguments: tuple) -> tuple[Any, bool]:
    """Compiles `jitted()` for the current `absent_mesh`. Says too if cuDNN had to be stood in for.

    JAX after 0.10 refuses to compile cuDNN's attention without a device.
    """

    def compiled() -> Any:
        lowered = jitted().trace(*arguments).lower(lowering_platforms=("cuda",))
        return lowered.compile({"xla_gpu_autotune_level": 0})

    try:
        with mock.patch(_CUDNN, lambda: 91200):  # JAX has no public way to assume a version.
            return compiled(), False
    except jax.errors.JaxRuntimeError as error:
        if "dnn" not in str(error).lower():
            raise
    jax.clear_caches()
    with mock.patch.object(jax.nn, "dot_product_attention", _stand_in):
        return compiled(), True


def _stand_in(query: Array, key: Array, value: Array, mask: Any = None, **_: Any) -> Array:
    """Computes nonsense, but reads, keeps and writes the arrays that cuDNN's attention does."""
    return _keeping(query, key, value, () if mask is None else (mask.astype(query.dtype),))


@jax.custom_vjp
def _keeping(query: Array, key: Array, value: Array, bias: tuple[Array, ...]) -> Array:
    return _forward(query, key, value, bias)[0]


def _forward(*inputs: Any) -> tuple[Array, Any]:
    context = _mixed(inputs[0], inputs := jax.lax.optimization_barrier(inputs))
    return context, (inputs, context)


def _backward(kept: Any, gradient: Array) -> tuple:
    (query, key, value, bias), *_ = read = jax.lax.optimization_barrier((*kept, gradient))
    return *(_mixed(x, read) for x in (query, key, value)), jax.tree.map(jnp.zeros_like, bias)


def _mixed(like: Array, read: Any) -> Array:
    """An array that is written whole, and depends on all those that are `read`."""
    return jax.lax.optimization_barrier(like * sum(x.ravel()[0] for x in jax.tree.leaves(read)))


_keeping.defvjp(_forward, _backward)


def _description(gpu: Gpu) -> str:
    """XLA's `GpuTargetConfigProto`, as text. The clock and the cache only guide its fusions."""
    kibibytes, threads = _OF_CORE.get(gpu.capability, _OF_OTHER_CORES)
    major, minor = str(gpu.capability).split(".")
    return f"""
        platform_name: "CUDA" device_description_str: "NVIDIA {gpu.kind}"
        dnn_version_info {{ major: 9 minor: 12 }} runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {gpu.cores} fpus_per_core: 128 clock_rate_ghz: 1.98
            device_memory_size: {round(gpu.gigabytes * 1e9)} l2_cache_size: 52428800
            memory_bandwidth: {gpu.bandwidth * 10**9}
            shared_memory_per_block: 49152 shared_memory_per_core: {1024 * kibibytes}
            shared_memory_per_block_optin: {1024 * (kibibytes - 1)}
            threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {threads}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}
    """
