"""Manifests: tables with one row for each clip."""
