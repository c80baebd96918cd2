"""Frozen settings. Each default and help text is defined once, here."""
