"""Keras layers, set metrics and losses."""
