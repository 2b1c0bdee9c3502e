"""The reverse proxy behind `devrole serve` and `devrole launch`."""
