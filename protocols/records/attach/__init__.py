"""Giving each record its events or its image."""
