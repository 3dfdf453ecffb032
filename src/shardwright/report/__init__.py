"""Renders results for people: in the terminal, as an HTML page and as a trace."""
