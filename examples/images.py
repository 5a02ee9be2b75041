"""Reads the picture that an example runs on."""

import numpy as np
from skimage import color, data, io, util


def read_rgb(path):
    """One image as float32 of shape (height, width, 3). By default, a photograph of a retina."""
    try:
        image = io.imread(path) if path else data.retina()
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {path} as an image: {error}") from error
    # A GIF is a stack even when it has one frame.
    while image.ndim > 2 and len(image) == 1 and not _is_one_image(image):
        image = image[0]
    if not _is_one_image(image):
        raise ValueError(
            f"{path} holds an array of shape {image.shape}, which is not one grey or colour "
            "image.\nSave one plane of it, with at most four channels, and pass that."
        )
    image = np.atleast_3d(util.img_as_float32(image))
    return image[..., :3] if image.shape[-1] > 2 else color.gray2rgb(image[..., 0])


def _is_one_image(array):
    return array.ndim == 2 or (array.ndim == 3 and array.shape[-1] <= 4)
