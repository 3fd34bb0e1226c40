"""The files of a run directory, which is the only interface between a run's jobs.

Three records can't be rebuilt, and are protected: `run.json` (`directory`), the metrics log
(`metrics_log`) and each job's score journal (`score_journal`). Score files and TensorBoard's events
are written from those. Nothing here imports torch or the user's code.
"""
