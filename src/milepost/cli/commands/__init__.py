"""Each command takes its parsed options, and calls the layers below."""
