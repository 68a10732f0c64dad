"""Control signals: videos that steer a model, computed from the target or stored beside it."""
