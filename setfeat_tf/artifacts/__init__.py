"""Model files and named models."""
