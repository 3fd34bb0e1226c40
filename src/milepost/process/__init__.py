"""This process's threads, signals and garbage collector."""
