"""Tar shards, indexed once and then read by byte range."""
