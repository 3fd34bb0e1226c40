"""An experiment as text and back: parameters, overrides, importing and `run.json`."""
