"""What the examples make of the file that they are given."""

import numpy as np
import pytest
import tifffile

from examples.images import read_rgb


def saved(folder, shape):
    tifffile.imwrite(folder / "image.tif", np.full(shape, 255, np.uint8))
    return folder / "image.tif"


@pytest.mark.parametrize(
    "shape", [(70, 90), (70, 90, 1), (70, 90, 2), (70, 90, 4), (1, 70, 90), (1, 70, 90, 3)]
)
def test_one_image_is_read_as_rgb(shape, tmp_path):
    expected = np.ones((70, 90, 3), np.float32)
    np.testing.assert_array_equal(read_rgb(saved(tmp_path, shape)), expected, strict=True)


@pytest.mark.parametrize("shape", [(7, 70, 90), (7, 70, 90, 3), (70, 90, 5)])
def test_a_stack_is_refused(shape, tmp_path):
    with pytest.raises(ValueError, match=r"not one grey or colour image.\nSave one plane"):
        read_rgb(saved(tmp_path, shape))
