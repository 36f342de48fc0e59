"""Showing a fit: tables, plots, and export to ArviZ."""
