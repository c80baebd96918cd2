"""Finds image files and decodes them to pixels."""
