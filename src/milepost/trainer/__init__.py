"""The Trainer and its loop, which steps a `stage` and then calls the `duties`."""
