"""A save, in the order that data flows: capture, plan, staging, snapshot and commit."""
