"""Metrics over a data set."""
