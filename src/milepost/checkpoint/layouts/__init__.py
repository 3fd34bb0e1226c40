"""Other tools' files, as further sources for `load/`. Nothing in them is ever executed."""
