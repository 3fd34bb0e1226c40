"""Object stores: S3, and any other that fsspec knows."""
