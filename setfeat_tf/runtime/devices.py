"""Selects the devices and the precision. Call these functions before TensorFlow runs any operation."""

import functools
import json
import logging
import os
from pathlib import Path

import tensorflow as tf

from setfeat_tf.errors import UserError

PRECISION_VARIABLE = "SETFEAT_PREDICTION_PRECISION"
_ROOT_DIRECTORY = Path("/")
_MAX_COMPILED_CAPABILITY = 9  # TensorFlow 2.22 has kernels up to Hopper. The wheel's build information omits this.
_GPU_EXTRA_MESSAGE = (
    "This machine has an NVIDIA GPU that TensorFlow cannot use. Install the gpu extra: pip install 'setfeat-tf[gpu]'"
)

logger = logging.getLogger(__name__)


def select_device(device: str = "auto", *, allow_cpu_fallback: bool = True) -> None:
    """Applies the `device` setting, and logs the device.

    Args:
        device: `auto`, `cpu` or `gpu`.
        allow_cpu_fallback: Whether `auto` may use the CPU on a machine whose GPU TensorFlow cannot use.

    Raises:
        UserError: If the device is unavailable, or TensorFlow has already started on another.
    """
    if device == "cpu":
        _set_visible_gpus([])
    elif not has_gpu() and _has_unusable_gpu():
        if device == "gpu" or not allow_cpu_fallback:
            raise UserError(f"{_GPU_EXTRA_MESSAGE}, or set `device=cpu`.")
        logger.warning("%s.", _GPU_EXTRA_MESSAGE)
    elif device == "gpu" and not has_gpu():
        raise UserError("`device=gpu` was requested, but no GPU is visible.")
    logger.info("Device: %s", describe_device())
    if any(major > _MAX_COMPILED_CAPABILITY for major, _ in _get_compute_capabilities()):
        logger.warning(
            "TensorFlow has no compiled kernels for this GPU. The driver compiles and caches them on first use, which "
            "can take 30 minutes or more. Set CUDA_VISIBLE_DEVICES=-1 to use the CPU instead."
        )


def describe_device() -> str:
    """Returns the names of the visible GPUs, or CPU."""
    gpus = tf.config.get_visible_devices("GPU")
    return ", ".join(tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus) or "CPU"


def has_gpu() -> bool:
    """Returns whether TensorFlow will run on a GPU."""
    return bool(tf.config.get_visible_devices("GPU"))


def create_local_strategy(replica_count: int | None) -> tf.distribute.Strategy:
    """Returns a `MirroredStrategy` over that many GPUs (by default all), or over that many logical CPUs.

    Raises:
        UserError: If there are fewer devices than `replica_count`.
    """
    if has_gpu():
        gpus = _select_gpus(tf.config.list_logical_devices("GPU"), replica_count)
        return get_collective_strategy(tuple(gpu.name for gpu in gpus))
    cpu_count = replica_count or 1
    cpu = tf.config.list_physical_devices("CPU")[0]
    if cpu_count > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
        try:
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * cpu_count)
        except RuntimeError as error:
            raise UserError(f"`replicas={cpu_count}` on a CPU must be set before TensorFlow starts.") from error
    cpus = [f"CPU:{index}" for index in range(cpu_count)]
    return tf.distribute.MirroredStrategy(cpus, tf.distribute.ReductionToOneDevice())


@functools.cache
def get_collective_strategy(device_names: tuple[str, ...]) -> tf.distribute.Strategy:
    """Returns the process's one `MirroredStrategy` over these devices; a second would reuse its collective keys."""
    return tf.distribute.MirroredStrategy(list(device_names))


def create_training_strategy(replica_count: int | None) -> tf.distribute.Strategy:
    """As `create_local_strategy`; with `TF_CONFIG`, waits for all its workers and spans them, with NCCL on GPUs."""
    if not os.environ.get("TF_CONFIG"):
        return create_local_strategy(replica_count)
    try:
        cluster_config = json.loads(os.environ["TF_CONFIG"])
        task = cluster_config["task"]
        logger.info("Worker address: %s", cluster_config["cluster"][task["type"]][task["index"]])
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"TF_CONFIG must be JSON with a cluster and a task ({error!r})") from error
    implementations = tf.distribute.experimental.CommunicationImplementation
    if has_gpu():
        _set_visible_gpus(_select_gpus(tf.config.get_visible_devices("GPU"), replica_count))
    elif (replica_count or 1) > 1:
        raise UserError(f"`replicas={replica_count}` with TF_CONFIG requires GPUs: a CPU worker is one replica.")
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=implementations.NCCL if has_gpu() else implementations.AUTO
    )
    return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)


def resolve_precision(precision: str) -> str:
    """Returns `precision`, or for `auto` the fastest dtype policy that the device supports."""
    if precision == "float32":
        disable_tensor_float_32()
    if precision != "auto":
        return precision
    if capabilities := _get_compute_capabilities():
        capability = min(capabilities)
        if capability >= (8, 0):
            return "mixed_bfloat16"
        return "mixed_float16" if capability >= (7, 0) else "float32"
    cpu_info = Path("/proc/cpuinfo")
    has_bfloat16 = cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    return "mixed_bfloat16" if has_bfloat16 and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0" else "float32"


def can_predict_in_bfloat16() -> bool:
    """Returns whether the device has bfloat16 arithmetic, and `SETFEAT_PREDICTION_PRECISION` is not `float32`.

    Raises:
        UserError: If that variable is neither `auto` nor `float32`.
    """
    precision = os.environ.get(PRECISION_VARIABLE) or "auto"
    if precision not in ("auto", "float32"):
        raise UserError(f"{PRECISION_VARIABLE} must be auto or float32. Received: {PRECISION_VARIABLE}={precision}")
    return resolve_precision(precision) == "mixed_bfloat16"


def disable_tensor_float_32() -> None:
    """Makes float32 products on a GPU exact. By default, GPUs from Ampere round their inputs to 10 bits."""
    tf.config.experimental.enable_tensor_float_32_execution(False)


def _has_unusable_gpu() -> bool:
    """Returns whether the NVIDIA driver exposes a GPU that the user has not hidden and TensorFlow did not find."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and not tf.config.list_physical_devices("GPU") and _has_nvidia_driver()


def _has_nvidia_driver() -> bool:
    # WSL2 exposes any vendor's GPU as /dev/dxg, and mounts the Windows driver's libraries.
    is_wsl_gpu = all((_ROOT_DIRECTORY / path).exists() for path in ("dev/dxg", "usr/lib/wsl/lib/libcuda.so.1"))
    return is_wsl_gpu or any(_ROOT_DIRECTORY.glob("dev/nvidia[0-9]*"))


def _get_compute_capabilities() -> list[tuple[int, int]]:
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return [detail.get("compute_capability", (0, 0)) for detail in details]


def _select_gpus[Device](gpus: list[Device], replica_count: int | None) -> list[Device]:
    if replica_count and replica_count > len(gpus):
        raise UserError(f"`replicas={replica_count}` exceeds the {len(gpus)} visible GPUs.")
    return gpus[:replica_count]


def _set_visible_gpus(gpus: list[tf.config.PhysicalDevice]) -> None:
    if gpus == tf.config.get_visible_devices("GPU"):
        return
    try:
        tf.config.set_visible_devices(gpus, "GPU")
    except RuntimeError as error:
        raise UserError("`device` and `replicas` cannot hide GPUs after TensorFlow has started.") from error
