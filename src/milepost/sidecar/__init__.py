"""Sidecars: processes that follow a trainer's checkpoints, and score or decode each one."""
