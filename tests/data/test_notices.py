"""Whatever is dropped, merged or repeated gets a line, and clean data gets none."""

import struct

import numpy as np
import pytest
from PIL import Image

from tests.data.helpers import PIXELS, ROWS, SPLITS, assert_standard, encode, layout, write, zipped
from tsa_jax.core.errors import UserError
from tsa_jax.data import ImageTasks, dataset_from_arrays, load_dataset
from tsa_jax.data.images.image_files import decode_image, list_images, open_image
from tsa_jax.data.readers.support import support_examples

PHOTO = Image.fromarray(PIXELS["ant"][0][::-1])
CLEAN = layout("{split}/{name}/{file}")


def icon(colour):
    image = Image.new("RGBA", (32, 32), (255, 255, 255, 0))
    image.paste(colour, (8, 8, 24, 24))
    return encode(image)


def test_clean_data_gets_no_line(tmp_path, caplog):
    clutter = [".DS_Store", ".git/a.png", "val/cat/._a.png", "val/.ipynb_checkpoints/a.png"]
    others = {"README.txt": "x", "val/cat/icon.png": icon((200, 0, 0, 255)), ".gitignore": "x"}
    phone = encode(PHOTO, "MPO", save_all=True, append_images=[PHOTO])
    files = CLEAN | dict.fromkeys(clutter, "x") | others | {"val/cat/phone.jpg": phone}
    load_dataset(write(tmp_path / "a", files))
    load_dataset(write(tmp_path, {"a.zip": zipped(files)}) / "a.zip")
    assert not caplog.text


def four_bands():
    data = encode(Image.fromarray(np.dstack([PHOTO, PIXELS["bee"][0][..., 0]])), "TIFF")
    return data, data.replace(
        struct.pack("<HHIH", 338, 3, 1, 2), struct.pack("<HHIH", 338, 3, 1, 0)
    )


@pytest.mark.parametrize(
    ("name", "data", "line"),
    [
        *[
            (
                f"val/cat/stack.{kind}",
                encode(PHOTO, kind, save_all=True, append_images=more),
                "page",
            )
            for kind in ("tiff", "gif")
            for more in [[Image.new("RGB", (32, 32))]]
        ],
        ("val/cat/white.png", icon((255, 255, 255, 255)), "nothing is left to see"),
        ("val/cat/infrared.tif", four_bands()[0], "is read as opacity"),
        ("val/cat/infrared.tif", four_bands()[1], "Bands past the third"),
        ("val/.22/a.png", encode(PHOTO), "hidden images"),
        ("val/cat/.5.png", encode(PHOTO), "hidden images"),
        ("more.zip", zipped({"emu/a.png": encode(PHOTO)}), "Left out archives"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("packed", [False, True])
def test_what_is_lost_is_named(tmp_path, caplog, name, data, line, packed):
    if not packed:
        load_dataset(write(tmp_path / "a", CLEAN))  # The cache must not hide the change.
    files = CLEAN | {name: data}
    write(tmp_path / "a", {"a.zip": zipped(files)} if packed else files)
    load_dataset(tmp_path / "a" / ("a.zip" * packed))
    (message,) = caplog.messages
    assert line in message and name in message


@pytest.mark.parametrize(
    ("shape", "line"), [((6, 8, 8, 4), "read as opacity"), ((6, 1024, 3), "like a signal")]
)
def test_arrays_that_are_not_pictures_are_named(caplog, shape, line):
    dataset_from_arrays(np.random.default_rng(0).random(shape), [0, 0, 1, 1, 2, 2])
    (message,) = caplog.messages
    assert line in message and "Image 0, Image 1, Image 2 and 3 more" in message


def test_one_image_is_opened_whole_and_upright(tmp_path, caplog):
    exif = Image.Exif()
    exif[0x0112] = 6
    write(tmp_path, {"a.png": encode(PIXELS["ant"][0][:20, :, 0], exif=exif), ".b.png": b"x"})
    image = open_image(*list_images([tmp_path]))
    assert (image.mode, image.size) == ("RGB", (20, 32)) and ".b.png" in caplog.text
    np.testing.assert_array_equal(
        np.asarray(image)[..., 2], np.rot90(PIXELS["ant"][0][:20, :, 0], -1)
    )
    open_image(icon((255, 255, 255, 255)), "white.png")
    assert "nothing is left to see of white.png" in caplog.text


def test_heic_is_read():
    heif = pytest.importorskip("pillow_heif")
    heif.register_heif_opener()
    pixels = decode_image(encode(Image.new("RGB", (64, 48), (200, 40, 40)), "HEIF"), 4)
    np.testing.assert_allclose(pixels, np.broadcast_to((200, 40, 40), (4, 4, 3)), atol=4)


@pytest.mark.parametrize(
    ("code", "codec"), [(34712, "JPEG 2000"), (50001, "WebP"), (9, "method 9")]
)
def test_a_missing_codec_is_not_called_damage(code, codec):
    plain, other = (struct.pack("<HHIH", 259, 3, 1, value) for value in (1, code))
    with pytest.raises(UserError, match=f"a.tif is a TIFF compressed with {codec}, .* is missing"):
        decode_image(encode(PHOTO, "TIFF").replace(plain, other), 8, "a.tif")
    with pytest.raises(UserError, match="damaged"):
        decode_image(encode(PHOTO, "TIFF")[:900], 8)


def test_copies_are_counted_by_content(tmp_path, caplog):
    ant, cat = PIXELS["ant"], PIXELS["cat"]
    extra = {f"test/fox/{i}.bmp": encode(ant[i], "BMP") for i in range(2)}
    extra |= {"val/dog/a.png": encode(cat[0]), "val/cat/cat_1 (1).png": encode(cat[1])}
    load_dataset(write(tmp_path / "pets", CLEAN | extra))
    assert caplog.messages == [
        "pets has the same images in classes of different splits: ant = fox (2); 2 images in all.",
        "pets has the same images under different labels: cat = dog (1); 1 image in all.",
        "pets has copies of an image within its class: cat (1); 1 image in all.",
    ]


def test_a_copy_is_never_in_both_support_and_query():
    tags = np.array([(c, i // 2, 0) for c in range(15) for i in range(8)], np.uint8)
    dataset = dataset_from_arrays(tags[:, None, None], tags[:, 0])
    task = ImageTasks(dataset, shots=3, queries=5).sample("test", np.arange(300))
    support, query = (np.rint(batch.inputs[:, :, 0, 0] * 255) @ [4, 1, 0] for batch in task)
    assert not (support[:, :, None] == query[:, None, :]).any()
    np.testing.assert_array_equal(query[:, :5] // 4, support[:, :5] // 4)
    np.testing.assert_allclose(np.bincount(query.ravel().astype(int) % 4) / query.size, 0.25, 0.15)
    with pytest.raises(UserError, match=r"mostly copies.* \(4, train\)"):
        ImageTasks(dataset, shots=4, queries=1).check()


def nested(root):
    return write(root, {f"{n[0] < 'd'}/{n}/{f}": encode(image) for _, n, f, image in ROWS})


def test_folders_within_classes_get_a_notice_and_a_depth(tmp_path, caplog):
    load_dataset(nested(tmp_path))
    assert "7 folders of images were merged into 2 classes" in caplog.text
    caplog.clear()
    assert len(load_dataset(tmp_path, class_depth=1, all_test=True)[0].classes("test")) == 2
    (dataset,) = load_dataset(tmp_path, class_depth=2, all_test=True)
    assert len(dataset.classes("test")) == 7 and not caplog.text
    np.testing.assert_array_equal(dataset.images("test", "True/bee"), PIXELS["bee"])
    with pytest.raises(UserError, match="no class folders 3 levels down"):
        load_dataset(tmp_path, class_depth=3)


@pytest.mark.parametrize(("wrapper", "split"), [("test", 2), ("Testing/images", 2), ("val", 1)])
def test_a_lone_held_out_split_is_kept_whole(tmp_path, wrapper, split):
    (dataset,) = load_dataset(write(tmp_path, layout(wrapper + "/{name}/{file}")))
    assert [len(dataset.classes(s)) for s in SPLITS] == [7 * (i == split) for i in range(3)]
    with pytest.raises(UserError, match="only for scoring"):
        ImageTasks(dataset).check()


@pytest.mark.parametrize(
    "names", [("train_images", "val_images", "test_images"), ("base", "val", "novel")]
)
def test_split_folders_under_other_names(tmp_path, names):
    folder = dict(zip(SPLITS, names, strict=True))
    files = {f"{folder[s]}/{n}/{f}": encode(image) for s, n, f, image in ROWS}
    assert_standard(*load_dataset(write(tmp_path, files)))


@pytest.mark.parametrize("pattern", ["{split}/{name}/{file}", "all/{split}/{file}"])
def test_support_that_holds_splits_is_refused(tmp_path, pattern):
    refusal = pytest.raises(UserError, match="holds the splits test, train, val")
    with refusal, support_examples(write(tmp_path, layout(pattern))):
        pass


def lists(line, name="{split}.txt"):
    rows = [(s, line.format(name=n, file=f, stem=f[:-4], i=len(n))) for s, n, f, _ in ROWS]
    text = {split: "\n".join(dict.fromkeys(x for s, x in rows if s == split)) for split in SPLITS}
    return layout("data/{name}/{file}") | {name.format(split=s): text[s] for s in SPLITS}


@pytest.mark.parametrize(
    "files",
    [
        *map(lists, ["{name}/{file}", "./{name}", "{name} {i}", "{i} {name}", "{name},{i}"]),
        *map(lists, ["data\\{name}\\", "/home/me/{name}/{file} {i}", "{name}/{stem}", "{file}"]),
        lists("{name}/{file}\t{name}"),
        *(lists("{name}", name) for name in ("{split}_classes.txt", "lists/pets_{split}.lst")),
        lists("{name}", "{split}.csv"),
        lists("Class;Remarks\n{name};checked twice", "{split}.csv"),
    ],
    ids=range(14),
)
def test_lists_in_other_forms_give_the_users_split(tmp_path, caplog, files):
    assert_standard(*load_dataset(write(tmp_path, files)))
    assert not caplog.text


def test_images_that_no_list_names_are_left_out(tmp_path, caplog):
    files = lists("{name}/{file}") | {"data/cat/new.png": encode(PHOTO)}
    assert_standard(*load_dataset(write(tmp_path, files)))
    assert "in no class: " in caplog.text and "new.png" in caplog.text


def test_lists_that_cannot_be_followed_are_refused(tmp_path):
    with pytest.raises(UserError, match="look like a split, but name no class folder"):
        load_dataset(write(tmp_path / "a", lists("n0{i}")))
    shared = lists("{name}/{file}") | {"val.txt": "cat/cat_0.png\nant/ant_0.png"}
    with pytest.raises(UserError, match=r"more than one split: ant \(train, val\)"):
        load_dataset(write(tmp_path / "b", shared))


@pytest.mark.parametrize("name", ["splits.json", "train_test_split.txt", "test.txt"])
def test_a_split_file_that_is_not_read_is_named(tmp_path, caplog, name):
    load_dataset(write(tmp_path, layout("{name}/{file}") | {name: "1 0"}))
    assert f"No split was taken from {name}" in caplog.text
