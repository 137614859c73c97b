"""Adapters for outside frameworks."""
