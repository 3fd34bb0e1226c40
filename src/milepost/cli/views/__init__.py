"""Draws what the layers below have found: as text, as a progress bar or as an HTML report."""
