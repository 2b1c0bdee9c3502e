"""Learns a policy from the rejections of a backend that has no render endpoint."""
