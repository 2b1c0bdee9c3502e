"""Batch files and training sets: their rows, columns and files."""
