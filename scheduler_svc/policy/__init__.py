"""Decides which sequences run in a step, and how many tokens each of them gets."""
