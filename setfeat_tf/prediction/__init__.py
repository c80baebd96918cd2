"""Classifies images against enrolled examples."""
