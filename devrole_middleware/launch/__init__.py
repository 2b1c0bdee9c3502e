"""Runs a coding agent against a backend, through a private proxy."""
