"""The TensorFlow import, devices, atomic writes and the archive format."""
