from kinoloom.families.common.codec import to_tensor

__all__ = ["to_tensor"]
