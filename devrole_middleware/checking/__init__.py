"""The acceptance tests behind `devrole check`."""
