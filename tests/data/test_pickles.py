import collections
import os
import pickle

import numpy as np
import pytest

from tests.data.helpers import PIXELS, python2, write
from tsa_jax.core.errors import UserError
from tsa_jax.data.readers import pickles, trees

IMAGES = PIXELS["cat"]


def load(folder, data):
    return pickles.load(trees.disk_file(write(folder, {"a.pkl": data}) / "a.pkl"))


@pytest.mark.parametrize("protocol", ["python2", *range(6)])
def test_values_survive_every_protocol(tmp_path, protocol):
    value = {
        "images": IMAGES,
        "fortran": np.asfortranarray(IMAGES),
        "transposed": IMAGES.transpose(0, 3, 1, 2),
        "big_endian": np.arange(300, dtype=">i4"),
        "names": np.array(["ant", "bee"]),
        "ragged": np.array([np.arange(2), np.arange(3)], object),
        "empty": np.zeros((0, 3)),
        "rows": collections.OrderedDict({np.int64(3): [np.float32(0.5), None, True]}),
    }
    data = python2(value) if protocol == "python2" else pickle.dumps(value, protocol)
    np.testing.assert_equal(load(tmp_path, data), value | {"ragged": list(value["ragged"])})


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_cannot_call_a_function(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    data = pickle.dumps({"data": np.array([MakesAFolder()])}, protocol)
    with pytest.raises(UserError, match=r"a.pkl asks for \w+.mkdir, and was not loaded"):
        load(tmp_path, data)
    assert not (tmp_path / "made").exists()


def test_a_pickle_cut_anywhere_is_reported(tmp_path):
    data = python2({"data": IMAGES[:1], "labels": [0]})
    for length in [*range(1, 200, 7), *range(len(data) - 30, len(data))]:
        with pytest.raises(UserError, match=r"a\.pkl"):
            load(tmp_path, data[:length])
