"""Exports a model for deployment."""
