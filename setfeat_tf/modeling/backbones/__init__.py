"""Backbones: the networks whose outputs the mappers read."""
