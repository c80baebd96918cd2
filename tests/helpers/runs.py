"""Trains in this process, and reads what a run wrote."""

import collections
import json

import numpy as np
import tensorflow as tf

from setfeat_tf.runtime.archive import Archive
from setfeat_tf.training.entry_points import run_training
from tests.helpers.fixtures import parse_train_config


def train_tiny_run(data_directory, run_directory, *flags, export=False, **options):
    config = parse_train_config(f"--data_dir={data_directory}", f"--run_dir={run_directory}", *flags)
    return run_training(config, export=export, **options)


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def read_logged_steps(run_directory):
    """Returns the sorted steps of each TensorBoard tag."""
    steps_by_tag = collections.defaultdict(list)
    for path in sorted(run_directory.glob("events/*")):
        for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator():
            event = tf.compat.v1.Event.FromString(record)
            for value in event.summary.value:
                steps_by_tag[value.tag].append(event.step)
    return {tag: sorted(steps) for tag, steps in steps_by_tag.items()}


def read_final_state(run_directory):
    return Archive.load(max(run_directory.glob("checkpoints/episodic-*.npz")), "checkpoint").arrays


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_outcome(actual_directory, expected_directory):
    np.testing.assert_equal(read_final_state(actual_directory), read_final_state(expected_directory))
    assert read_results(actual_directory) == read_results(expected_directory)
    actual_steps = read_logged_steps(actual_directory)
    for tag, expected_steps in read_logged_steps(expected_directory).items():
        assert len(set(actual_steps[tag])) == len(actual_steps[tag]), tag
        assert set(expected_steps) <= set(actual_steps[tag]), tag
