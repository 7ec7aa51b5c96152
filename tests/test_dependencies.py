"""What the lowest versions in setup.cfg were chosen for. Older ones fail these tests."""

import io

import numpy as np
import threadpoolctl
from PIL import Image

from tsa_jax.data.images.image_files import decode_image


def test_avif_is_read():
    file = io.BytesIO()
    Image.new("RGB", (8, 8), (200, 30, 30)).save(file, "AVIF")
    np.testing.assert_allclose(decode_image(file.getvalue(), 8)[4, 4], [200, 30, 30], atol=4)


def test_the_threads_of_numpys_blas_can_be_limited():
    with threadpoolctl.threadpool_limits(1):
        libraries = [x for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"]
    assert {library["num_threads"] for library in libraries} == {1}
