import numpy as np
import pandas as pd
import pytest
from PIL import Image

from protocols.errors import InputError
from protocols.records import archives
from protocols.records.archives import read_archive
from protocols.records.images.encoding import ImageEncoding
from protocols.records.images.fitting import cropped_images, fit_images
from protocols.records.images.pictures import ImageFiles, Pictures
from protocols.records.images.settings import ImageSettings
from protocols.records.loading import load_records
from protocols.records.settings import Reading

GREY = np.random.default_rng(0).integers(256, size=(6, 20, 20), dtype=np.uint8)
ALL = np.arange(6)
SAME = ImageEncoding(colours=1, height=20, width=20)


def files(folder, *names):
    return Pictures.of(ImageFiles(pd.Series(names), folder))


@pytest.mark.parametrize(
    "images",
    [
        GREY,
        GREY[:, None],
        GREY / 255,
        GREY.astype(np.int64),
        GREY.astype(np.uint16) * 257,
        np.repeat(GREY[..., None], 3, 3),
    ],
)
@pytest.mark.parametrize("resident", [0, 1 << 20])
def test_any_layout_of_an_archive_gives_the_same_rows(images, resident, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_RESIDENT_BYTES", resident)
    np.savez_compressed(tmp_path / "a.npz", images=images, labels=ALL[:, None])
    table, pictures = read_archive(tmp_path / "a.npz")
    rows = fit_images(pictures, ImageSettings()).rows(pictures)
    assert (table.labels.tolist(), rows.shape) == (ALL.tolist(), (6, 1, 20, 20))
    assert rows[ALL].dtype == np.float32
    np.testing.assert_allclose(rows[ALL[::-2]][:, 0], GREY[::-2] / 255, atol=1e-6)


def test_an_archive_in_parts_and_its_findings(tmp_path):
    np.savez(
        tmp_path / "a.npz",
        train_images=GREY[:2],
        train_labels=[[1, 1], [0, 0]],
        test_images=GREY[2:3],
        test_labels=[[0, 1]],
        findings=["Mass", "Edema"],
    )
    table, pictures = read_archive(tmp_path / "a.npz")
    assert table.labels.tolist() == ["Mass|Edema", "No finding", "Edema"]
    np.testing.assert_array_equal(
        read_archive(tmp_path / "a.npz", "test")[1].pixels(0), pictures.pixels(2)
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": GREY}, "no array named images"),
        ({"images": GREY[0]}, "shape"),
        ({"images": GREY, "labels": ALL[:5]}, r"6 images, but labels has the shape \(5,\)"),
        ({"images": GREY, "patient": ALL[:5]}, "6 images, but patient has"),
        ({"images": GREY, "arrays": GREY}, "both images and arrays"),
        ({"images": GREY, "labels": ALL.astype(object)}, "not of objects"),
    ],
)
def test_a_bad_archive_is_explained(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_archive(tmp_path / "a.npz")


def test_files_of_any_depth_and_mode_read_alike_wherever_they_lie(tmp_path):
    (tmp_path / "images_001").mkdir()
    Image.fromarray(GREY[0]).save(tmp_path / "images_001/8.png")
    Image.fromarray(GREY[0].astype(np.uint16) * 257).save(tmp_path / "16.png")
    Image.fromarray(GREY[0]).convert("RGBA").save(tmp_path / "rgba.png")
    Image.fromarray(GREY[0]).save(tmp_path / "a.JPG", quality=100)
    names = ["8.png", "images_001\\8.png", "16.png", "rgba.png", "a.JPG"]
    table = pd.DataFrame({"id": ALL[:5], "hash": b"\xff", "path": names})
    (found,) = load_records(table, Reading(), role="new").pictures.stores
    assert [path.name for path in found.paths[2:]] == names[2:]
    with pytest.raises(InputError, match="'path' and 'side' both hold image paths"):
        load_records(table.assign(side=[None] * 4 + ["side.png"]), Reading(), role="new")
    images = SAME.rows(files(tmp_path, *names))[ALL[:5]]
    assert np.abs(images - GREY[0] / 255).max() < 0.01


def test_large_images_are_scaled_to_256_and_cropped_about_the_centre(tmp_path):
    wide = np.zeros((512, 1024), np.uint8)
    wide[:, 250:774] = 255
    Image.fromarray(wide).save(tmp_path / "a.png")
    pictures = files(tmp_path, "a.png")
    image = fit_images(pictures, ImageSettings()).rows(pictures)[ALL[:1]]
    assert image.shape == (1, 1, 256, 256)
    assert image.min() == 1


def test_a_wild_image_stays_in_range_and_changes_no_other():
    images = GREY / 255
    images[0, :3, 0] = np.nan, np.inf, -7
    small = ImageEncoding(colours=1, height=16, width=16)
    wild, tame = (small.rows(Pictures.of(each))[ALL] for each in (images, GREY / 255))
    assert wild.min() >= 0
    assert wild.max() <= 1
    np.testing.assert_array_equal(wild[1:], tame[1:])


def test_a_broken_file_is_named_unless_that_would_tell_of_a_patient(tmp_path):
    Image.fromarray(GREY[0]).save(tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:99])
    pictures = files(tmp_path, "good.png", "cut.png", "gone.png", "")
    for row, message in enumerate(["cut.png cannot be read", "no image at", "no image at"], 1):
        with pytest.raises(InputError, match=message):
            SAME.rows(pictures)[np.array([row])]
    images = SAME.rows(pictures, lenient=True)[ALL[:4]]
    assert images.any((1, 2, 3)).tolist() == [True, False, False, False]


def test_no_image_loses_most_of_its_area_in_silence():
    def blank(height, width):
        return Pictures.of(np.zeros((3, height, width), np.uint8))

    with pytest.raises(InputError, match=r"strips of 12×500.*array_records"):
        fit_images(blank(12, 500), ImageSettings())
    wide = fit_images(blank(300, 1200), ImageSettings())
    assert wide.shape == (1, 128, 512)
    assert not cropped_images(wide, blank(100, 300), "A")
    square = fit_images(blank(12, 500), ImageSettings(image_size=16))
    for encoding, pictures in ((square, blank(12, 500)), (wide, blank(300, 300))):
        (doubt,) = cropped_images(encoding, pictures, "A")
        assert "3 of 3 sampled images" in doubt
