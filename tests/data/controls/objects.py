import numpy as np
from pycocotools import mask as coco


def coded(volume):
    """An object as Cosmos stores it, coded by pycocotools."""
    data = coco.encode(np.asfortranarray(volume.reshape(-1, 1), np.uint8))
    data["counts"] = data["counts"].decode()
    return {"segmentation_mask_rle": {"data": data, "mask_shape": list(volume.shape)}}
