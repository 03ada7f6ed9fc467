"""Tests that run on 4 ranks. As a package, its files may have the names of other test files."""
