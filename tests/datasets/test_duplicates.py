"""Finding re-encoded copies of images."""

from io import BytesIO

import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageDraw

from acd.datasets.duplicates import ImageIndex
from acd.datasets.images import LazyImage

PHOTOGRAPH = LazyImage.from_source(get_sample_data("grace_hopper.jpg", asfileobj=False))


def encode_image(image, image_format):
    buffer = BytesIO()
    image.save(buffer, image_format)
    return LazyImage(image_format, buffer.getvalue)


@pytest.mark.parametrize(("image_format", "size"), [("PNG", (512, 600)), ("JPEG", (512, 600)), ("WEBP", (336, 336))])
def test_find_copied_images_finds_reencoded_copy(image_format, size):
    copy = encode_image(PHOTOGRAPH.open().resize(size), image_format)
    assert ImageIndex([PHOTOGRAPH]).find_copied_images([copy]) == {PHOTOGRAPH.digest: PHOTOGRAPH}


def test_find_copied_images_ignores_image_with_added_object():
    image = PHOTOGRAPH.open()
    ImageDraw.Draw(image).ellipse((20, 500, 36, 516), "lime")
    assert ImageIndex([PHOTOGRAPH]).find_copied_images([encode_image(image, "PNG")]) == {}


def test_empty_index_has_no_copies():
    assert ImageIndex([]).find_copied_images([LazyImage.from_source(Image.new("RGB", (4, 4)))]) == {}
