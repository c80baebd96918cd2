import gc
import os

import pytest

from setfeat_tf.runtime.tensorflow_import import import_tensorflow
from tests.helpers import fixtures

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["SETFEAT_PREDICTION_PRECISION"] = "float32"  # The tolerances are then the same on every processor.
# The tests compile many steps and run each a few times, so compile time dominates.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
import_tensorflow()

import tensorflow as tf  # noqa: E402

from setfeat_tf.modeling import embedder  # noqa: E402
from setfeat_tf.runtime import devices  # noqa: E402


def pytest_configure(config):
    """Makes 4 logical CPUs. GPUs are visible only under `-m gpu`, where a single one is split into 2."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    gpus = tf.config.list_physical_devices("GPU")
    if config.option.markexpr != "gpu":
        tf.config.set_visible_devices([], "GPU")
    elif not gpus:
        raise pytest.UsageError("-m gpu needs a GPU that TensorFlow can use; run launch/setup.sh")
    else:
        tf.config.experimental.enable_tensor_float_32_execution(False)
        if len(gpus) == 1:
            tf.config.set_logical_device_configuration(gpus[0], [tf.config.LogicalDeviceConfiguration(4096)] * 2)


@pytest.fixture
def gpu_code_path(monkeypatch):
    """Runs the GPU's code: on real GPUs under `-m gpu`, and otherwise on logical CPUs with XLA and collectives."""
    if not devices.has_gpu():
        monkeypatch.setattr(devices, "has_gpu", lambda: True)
        # Batches are padded to this size, which on a CPU would take seconds at every validation.
        monkeypatch.setattr(embedder, "_GPU_BATCH_PIXELS", 64 * 16**2)
        monkeypatch.setattr(
            devices,
            "create_local_strategy",
            lambda count: devices.get_collective_strategy(tuple(f"CPU:{index}" for index in range(count or 1))),
        )


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Exempts earlier modules' objects from garbage collection. TensorFlow retains millions, which slows every pass."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, and turns off the embedding cache, which would make them interact."""
    os.environ["SETFEAT_EMBEDDING_CACHE_GB"] = "0"
    os.environ["SETFEAT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def embedding_cache(tmp_path, monkeypatch):
    """Turns on an empty embedding cache, and returns its directory."""
    monkeypatch.setenv("SETFEAT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SETFEAT_EMBEDDING_CACHE_GB")
    return tmp_path / "cache" / "embeddings"


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return fixtures.write_splits(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, tiny_data):
    """The directory and the completed process of one run of the real command. A test that modifies it makes a copy."""
    run_directory = tmp_path_factory.mktemp("runs") / "tiny"
    process = fixtures.run_command("train", *fixtures.TINY_RUN, f"--data_dir={tiny_data}", f"--run_dir={run_directory}")
    assert process.returncode == 0, process.stderr
    return run_directory, process
