"""The entry points that run inside another program: middleware, transport, callback."""
