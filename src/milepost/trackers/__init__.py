"""Followers that send a run's numbers to trackers. None of them imports torch."""
