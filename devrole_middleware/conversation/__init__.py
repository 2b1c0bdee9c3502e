"""The API-neutral model of a conversation, and the placement of its instructions."""
