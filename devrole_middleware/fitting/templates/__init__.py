"""Loading and rendering of Jinja chat templates."""
