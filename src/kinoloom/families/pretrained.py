from kinoloom.families.common.encoders import load_model, loading

__all__ = ["load_model", "loading"]
