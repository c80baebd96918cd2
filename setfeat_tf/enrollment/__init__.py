"""Enrolled examples and the classifier that is fitted on them."""
