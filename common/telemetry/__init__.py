"""Logs, spans and profiles."""
