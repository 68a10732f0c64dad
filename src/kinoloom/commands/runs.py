from kinoloom.runs.trained import Trained

__all__ = ["Trained"]
