"""Proves that a run resumes exactly, by comparing short runs."""
