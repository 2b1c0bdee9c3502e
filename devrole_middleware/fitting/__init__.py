"""Finds out what a back end can do."""
