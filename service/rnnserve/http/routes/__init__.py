"""Thin handlers over the service."""
