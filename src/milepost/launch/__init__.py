"""Runs the jobs of a run, as processes or in the caller's."""
