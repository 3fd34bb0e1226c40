"""Holds nothing but a `sitecustomize`, so that this folder can go on `PYTHONPATH`."""
