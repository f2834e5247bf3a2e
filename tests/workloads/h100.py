"""Compiles JAX functions for an H100 on a machine with no GPU. It needs `jax[cuda13]`.

Nothing runs, so XLA does no autotuning, and cuSOLVER's workspace is not counted.
"""

import functools
import importlib.metadata
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

import jaxkern as jk

# From the data sheet of the SXM5 card with 80 GB.
CORES, LANES, GIGAHERTZ = 132, 128, 1.98
INSTRUCTIONS_A_SECOND = CORES * LANES * GIGAHERTZ * 1e9
HOPPER, TURING = "major: 9 feature_extension: ACCELERATED_FEATURES", "major: 7 minor: 5"
_CARD = {
    "core_count": CORES,
    "fpus_per_core": LANES,
    "clock_rate_ghz": GIGAHERTZ,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
}


class Compiled(NamedTuple):
    temporary_bytes: int
    result_bytes: int
    # Branches, and loops of unknown length. The host waits at each, and at each turn of such a loop.
    waits: int
    text: str

    def waits_in_loops(self):
        """Returns how many further waits each loop of unknown length holds, in its body or in what that calls."""
        parts = dict(re.findall(r"^(%[\w.-]+) \(.*?\{\n(.*?)^\}", self.text, re.MULTILINE | re.DOTALL))

        def inside(name):
            called = set(re.findall(r"%[\w.-]+", parts[name])) & parts.keys()
            return _waits(parts[name]) + sum(map(inside, called))

        return [inside(re.search(r"body=(%[\w.-]+)", loop)[1]) for loop in _open_loops(self.text)]


def _open_loops(text):
    return [
        loop for loop in re.findall(r"^.* while\(.*$", text, re.MULTILINE) if "known_trip_count" not in loop
    ]


def _waits(text):
    return len(_open_loops(text)) + text.count(" conditional(")


def _installed_file(package, name):
    files = [file for found in importlib.metadata.distributions(name=package) for file in found.files]
    return next((file.locate() for file in files if file.name == name), None)


def can_compile():
    return bool(_installed_file("nvidia-cuda-nvcc", "ptxas"))


def can_count():
    return can_compile() and bool(_installed_file("nvidia-cuda-nvdisasm", "nvdisasm"))


@functools.cache
def _sharding(capability=HOPPER):
    card = _CARD | {"cuda_compute_capability": f"{{ {capability} }}"}
    fields = " ".join(f"{name}: {value}" for name, value in card.items())
    target = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} '
        'device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compile_for_h100(fn, *shapes, dtype="float32", capability=HOPPER):
    """`fn` of arrays with these shapes, on the library's GPU route. Another `capability` stands for an older card."""
    arrays = [jax.ShapeDtypeStruct(shape, dtype, sharding=_sharding(capability)) for shape in shapes]
    with jk.target_platform("gpu"):
        # With no card to time them on, trying each fusion's emitters only takes a third of the time.
        program = jax.jit(fn).lower(*arrays).compile({"xla_gpu_experimental_enable_fusion_autotuner": False})
    text, memory = program.as_text(), program.memory_analysis()
    return Compiled(memory.temp_size_in_bytes, memory.output_size_in_bytes, _waits(text), text)


def instructions_a_pair(fn, *shapes):
    """In the inner loop of `fn`'s Mosaic GPU kernel, for a kernel function with one exponential a pair."""
    with tempfile.TemporaryDirectory() as folder:
        jax.clear_caches()
        with (
            mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_TO=folder),
            jk.fused_products(),
        ):
            compile_for_h100(fn, *shapes)
        (source,), binary = Path(folder).glob("*.ptx"), Path(folder) / "kernel.cubin"
        subprocess.run(
            [_installed_file("nvidia-cuda-nvcc", "ptxas"), "-arch=sm_90a", source, "-o", binary], check=True
        )
        listing = subprocess.check_output(
            [_installed_file("nvidia-cuda-nvdisasm", "nvdisasm"), "-c", binary], text=True
        )
    # A loop runs from a label to a later jump back to it, and each instruction ends in a semicolon.
    loops = [found[1] for found in re.findall(r"^(\.L_x_\d+):(?=(.*?BRA[^\n]*\1\) ;))", listing, re.S | re.M)]
    inner = min((loop for loop in loops if "MUFU.EX2" in loop), key=len)
    return inner.count(";") / inner.count("MUFU.EX2")
