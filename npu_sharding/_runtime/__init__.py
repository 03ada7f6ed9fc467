"""Run one rank's part of a plan on plain tensors. Nothing here knows DTensor."""
