"""Queries compared with a map around any positions."""
