"""The inference servers that render a conversation without generating."""
