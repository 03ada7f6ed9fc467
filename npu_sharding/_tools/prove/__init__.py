"""`check`: prove a spec in one process."""
