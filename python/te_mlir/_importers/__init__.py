"""Importers, which turn the graphs of other frameworks into `te` programs."""
