"""Builds an experiment's models, data and extra state in the same way in every job."""
