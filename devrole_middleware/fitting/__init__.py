"""Finds the policy that each backend, model and API needs."""
