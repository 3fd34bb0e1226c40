"""Notices that a trainer has stopped making progress, says where, and ends it."""
