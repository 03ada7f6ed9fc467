"""Tools that explain, prove, debug and test specs. Nothing in the engine imports them."""
