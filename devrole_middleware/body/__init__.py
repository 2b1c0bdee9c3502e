"""A request body: compression, limits, and the records that hold its JSON."""
