"""The commands, grouped by what they work on. Each is a function with the command's own name.

It takes the parsed options, and returns the exit code, or None for 0. Slow imports, such as torch,
come inside it, once the options have been checked.
"""
