"""What the chips refuse or leave unwritten, and the ways around that."""
