"""The switches for a run that goes wrong, their report, and its replay."""
