"""Bytes in and out: object stores, media, text, tensor files and the console."""
