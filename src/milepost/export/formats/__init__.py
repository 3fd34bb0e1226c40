"""A writer for each export format, which reads back and verifies what it has written.

Each raises VerificationError for a file that doesn't match the model. `export.draft` calls them.
"""
