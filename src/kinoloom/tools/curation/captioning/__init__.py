"""Captions from a vision-language model, which runs in this process or behind an OpenAI-compatible server."""
