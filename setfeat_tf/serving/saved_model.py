"""Writes the next numbered SavedModel for TensorFlow Serving."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import filelock
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from setfeat_tf.artifacts.model_file import StoredModel
from setfeat_tf.enrollment.head import ClassifierHead
from setfeat_tf.errors import UserError, format_truncated_list
from setfeat_tf.modeling import tiles
from setfeat_tf.runtime import archive, atomic_files
from setfeat_tf.serving import warm_up
from setfeat_tf.serving.signatures import Signatures, create_signatures
from setfeat_tf.serving.xla_attributes import remove_xla_attributes

_GRAPH_PATH = "saved_model.pb"
_METADATA_PATH = "assets.extra/setfeat.json"


def export_saved_model(
    stored_model: StoredModel, directory: Path, head: ClassifierHead | None = None, class_names: Sequence[str] = ()
) -> Path:
    """Writes a SavedModel, runs each signature once, and then publishes it atomically as the next version.

    Args:
        stored_model: The model, in float32 and outside any strategy.
        directory: The directory of numbered versions. It is created if necessary.
        head: The classifier for `serving_default`. Without one, that signature returns sets.
        class_names: The name of each class of `head`.

    Returns:
        The directory of the new version.

    Raises:
        UserError: If `directory` is unsuitable or cannot be written, or the SavedModel does not run.
    """
    check_versions_directory(directory)
    temporary_path = atomic_files.create_temporary_path(directory.resolve() / "version")
    try:
        temporary_path.mkdir(parents=True)
        # TensorFlow interprets paths as glob patterns, so it accesses the version through a link with a plain name.
        with tempfile.TemporaryDirectory() as link_directory:
            link = Path(link_directory, "version")
            link.symlink_to(temporary_path)
            _write_version(stored_model, create_signatures(stored_model, head, class_names), link)
        with filelock.FileLock(directory / ".lock"):
            return temporary_path.rename(directory / str(max(_find_versions(directory), default=0) + 1))
    except (tf.errors.OpError, OSError) as error:
        cause = error.message[:300] if isinstance(error, tf.errors.OpError) else error.strerror
        raise UserError(f"cannot write to {directory}: {cause}; existing versions are intact") from error
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def check_versions_directory(directory: Path) -> None:
    """Raises `UserError` if `directory` is itself a version, or has numbered entries that are not versions."""
    if (directory / _GRAPH_PATH).exists():
        raise UserError(f"{directory} is one version of a model. Export to the directory that contains the versions.")
    if foreign_names := [path.name for path in _find_versions(directory).values() if not _is_version(path)]:
        raise UserError(
            f"{directory} has numbered entries that are not SavedModels ({format_truncated_list(foreign_names)}), "
            "which a server would load as versions. Export to another directory."
        )


def get_latest_fingerprint(directory: Path) -> str | None:
    """Returns the encoder fingerprint of the version that a server would load, or `None` if there is none."""
    versions = _find_versions(directory)
    if not versions:
        return None
    metadata_path = versions[max(versions)] / _METADATA_PATH
    return archive.read_json(metadata_path)["fingerprint"] if metadata_path.exists() else None


def _find_versions(directory: Path) -> dict[int, Path]:
    return {int(path.name): path for path in sorted(directory.glob("[0-9]*")) if path.name.isdecimal()}


def _is_version(path: Path) -> bool:
    """Returns whether `path` is a SavedModel, or an empty directory, whose replacement loses no files."""
    return path.is_dir() and (any(path.glob(f"{_GRAPH_PATH}*")) or not any(path.iterdir()))


def _write_version(stored_model: StoredModel, signatures: Signatures, version_directory: Path) -> None:
    # The CPU profile bounds the memory of attention, whatever device this process has.
    with tiles.use_profile(tiles.CPU):
        functions = {name: function.get_concrete_function() for name, function in signatures.items()}
    # Given concrete functions and plain variables, `save` neither traces again nor stores Keras objects.
    root = tf.Module()
    root.weights = list(functions["few_shot"].variables)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(version_directory), functions, options)
    graph_path = version_directory / _GRAPH_PATH
    saved_model = SavedModel.FromString(graph_path.read_bytes())
    if remove_xla_attributes(saved_model.meta_graphs[0].graph_def):
        graph_path.write_bytes(saved_model.SerializeToString())
    metadata = {**archive.create_format_header("export"), "fingerprint": stored_model.fingerprint}
    atomic_files.write_json(version_directory / _METADATA_PATH, metadata)
    requests = warm_up.create_requests(signatures)
    warm_up.write_requests(requests, version_directory)
    warm_up.run_requests(requests, version_directory)
