"""Bytes and time, as ratios to a peer in the same run. `./dev bench` runs them all."""
