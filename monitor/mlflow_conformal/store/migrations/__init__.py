"""Readers of what earlier releases stored. Nothing here writes in an old form."""
