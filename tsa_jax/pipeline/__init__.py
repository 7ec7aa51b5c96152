"""A whole run: its settings, phases, directory and results."""
