"""Exports a model for deployment, and prints the path of the result.

python -m setfeat_tf.export --support=examples --export_dir=models/setfeat
python -m setfeat_tf.export --support=examples --export_dir=models --format=litert
"""

from setfeat_tf.cli import runner
from setfeat_tf.config.export import ExportConfig
from setfeat_tf.runtime import tensorflow_import


def main(config: ExportConfig) -> None:
    tensorflow_import.import_tensorflow()
    from setfeat_tf.prediction.enrollment_sources import load_classifier
    from setfeat_tf.prediction.model import load
    from setfeat_tf.runtime import devices
    from setfeat_tf.serving import exporter

    assert config.export_dir is not None
    destination = exporter.resolve_destination(config.export_dir, config.output)
    devices.select_device()
    source = load_classifier(config) or load(config.model)
    print(source.export(destination, **config.output.to_settings()))


if __name__ == "__main__":
    runner.run_command(ExportConfig, main, __doc__)
