"""Scanned sources: which clips serve which task, and why the others do not."""
