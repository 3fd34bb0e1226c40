"""This process's threads, signals, launcher and garbage collector."""
