import re

import numpy as np
import pytest
from PIL import Image

from setfeat_tf import visualize
from setfeat_tf.analysis import plots, probes, visualization
from setfeat_tf.artifacts.named_models import load_model
from setfeat_tf.errors import UserError
from tests.helpers.fixtures import write_file
from tests.helpers.tiny_vit import write_tiny_vit
from tests.helpers.untrained_models import run_main, write_model


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.npz")


@pytest.fixture
def plotted_heatmaps(monkeypatch):
    """Records the arguments of `plot_heatmaps`, by title."""
    calls = {}
    plot_heatmaps = plots.plot_heatmaps

    def record_call(images, heatmaps, title):
        calls[title] = (images, heatmaps)
        return plot_heatmaps(images, heatmaps, title)

    monkeypatch.setattr(plots, "plot_heatmaps", record_call)
    return calls


def test_command_writes_plots_and_prints_statistics(model_path, tiny_data, tmp_path, capsys):
    output_directory = tmp_path / "plots [1]"
    run_main(visualize, f"--model={model_path}", f"--data_dir={tiny_data}", f"--out_dir={output_directory}")
    output = capsys.readouterr().out
    for name in ("tsne", "saliency", "attention", "pairs"):
        assert np.asarray(Image.open(output_directory / f"{name}.png")).std() > 5
        assert str(output_directory / f"{name}.png") in output
    assert re.search(r"Off-diagonal matches: \d+\.\d%\n.* of stage1: -?[01]\.\d{3}\n", output)
    assert np.loadtxt(output_directory / "vectors.tsv").shape == (3 * 6 * 2, 64)
    header, *rows = (output_directory / "labels.tsv").read_text().splitlines()
    assert header == "mapper\tclass"
    assert set(rows) == {f"{mapper}\tclass00{index}" for mapper in ("1a", "1b") for index in (6, 7, 8)}
    assert "vectors.tsv" in (output_directory / "projector_config.pbtxt").read_text()
    assert len(list(output_directory.glob("events.out.*"))) == 1


def test_dinov2_has_class_token_attention(tiny_data, tmp_path, plotted_heatmaps):
    flags = [f"--model={write_tiny_vit(tmp_path / 'vit')}", f"--data_dir={tiny_data}", "--classes=2"]
    run_main(visualize, *flags, f"--out_dir={tmp_path}")
    _, attention = plotted_heatmaps["Attention that each position receives"]
    _, saliency = plotted_heatmaps["Gradient saliency"]
    assert attention["class token"].shape == (2, 4, 4)
    assert np.ptp(attention["class token"]) > 0
    assert [heatmap.max() > 0 for heatmap in saliency.values()] == [True] * 5


def test_baseline_flag_selects_single_vector_model(model_path, tiny_data, tmp_path, monkeypatch):
    baseline_path = write_model(tmp_path / "baseline.npz", seed=1, layout=(0, 0, 0, 0))
    calls = []
    compute_saliency = probes.compute_saliency

    def record_call(*args):
        calls.append(args)
        return compute_saliency(*args)

    monkeypatch.setattr(probes, "compute_saliency", record_call)
    flags = [f"--model={model_path}", f"--data_dir={tiny_data}", "--classes=2", f"--out_dir={tmp_path}"]
    run_main(visualize, *flags, f"--baseline={baseline_path}")
    encode_fn, images, _ = calls[0]
    np.testing.assert_allclose(encode_fn(images), load_model(baseline_path).encoder(images), atol=1e-6)


def test_baseline_with_several_vectors_is_rejected(model_path, tiny_data, tmp_path):
    flags = [f"--model={model_path}", f"--data_dir={tiny_data}", f"--out_dir={tmp_path}"]
    with pytest.raises(UserError, match="`baseline` must compute 1 vector .* vector_count=2"):
        run_main(visualize, *flags, f"--baseline={model_path}")


def test_unwritable_output_directory_is_rejected_before_any_work(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(visualization, "load_model", lambda _: pytest.fail("The model was loaded."))
    with pytest.raises(UserError, match="`out_dir` must be a writable directory"):
        run_main(visualize, f"--data_dir={tiny_data}", f"--out_dir={write_file(tmp_path / 'file', '') / 'plots'}")
