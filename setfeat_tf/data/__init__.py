"""Converts labeled images to splits, episodes and tf.data pipelines."""
