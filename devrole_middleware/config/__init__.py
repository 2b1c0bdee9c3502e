"""Declares the options, and reads them from each source."""
