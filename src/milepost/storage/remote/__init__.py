"""Storage in object stores: S3, and any other that fsspec knows.

`remote_location` builds a `Location` from the few requests of a `Store`, which `object_store` makes
through fsspec and `s3` through botocore. `remote_lock` and `segmented_log` stand in for the `flock`
and the appending that such stores lack. `url` parses URLs, and `diagnosis` sorts errors.
"""
