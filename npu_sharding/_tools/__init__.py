"""Tools around the engine. Nothing in the engine imports them."""
