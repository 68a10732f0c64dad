"""Forecasts of a run's memory and FLOPs, made before it starts."""
