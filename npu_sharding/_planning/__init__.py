"""The cost model, the search for a plan, and one rank's part in it."""
