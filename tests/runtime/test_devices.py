import pytest

from setfeat_tf.errors import UserError
from setfeat_tf.runtime import devices


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_NVIDIA_DEVICES", tmp_path)
    monkeypatch.setattr(devices.tf.config, "list_physical_devices", lambda _: [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_unusable_gpu_stops_training(unusable_gpu):
    with pytest.raises(UserError, match=r"gpu extra.*`device=cpu`"):
        devices.select_device(allow_cpu_fallback=False)


def test_unusable_gpu_is_reported_by_other_commands(unusable_gpu, caplog):
    devices.select_device()
    assert "gpu extra" in caplog.text


def test_explicit_cpu_is_accepted(unusable_gpu, monkeypatch, caplog):
    with caplog.at_level("INFO"):
        devices.select_device("cpu", allow_cpu_fallback=False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        devices.select_device(allow_cpu_fallback=False)
    assert caplog.messages == ["Device: CPU"] * 2
