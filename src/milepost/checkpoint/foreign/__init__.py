"""Weights in other tools' files."""
