import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pydicom import Dataset
from pydicom.pixels import get_decoder
from pydicom.uid import JPEGLSLossless, RLELossless, SecondaryCaptureImageStorage

from protocols.errors import InputError
from protocols.records.images.pictures import ImageFiles
from protocols.records.loading import load_records
from protocols.records.settings import Reading

SHOWN = np.arange(256, dtype=np.uint8).reshape(16, 16)
LEVEL = SHOWN / 255


def write(path, pixels, bits, kind="MONOCHROME2", compress=False, **tags):
    file = Dataset()
    file.set_pixel_data(pixels, kind, bits)
    file.SOPClassUID, file.PatientName = SecondaryCaptureImageStorage, "Made^Up"
    file.update(tags)
    if compress:
        file.compress(RLELossless)
    file.save_as(path, enforce_file_format=True)
    return file


def read(path):
    return ImageFiles(pd.Series([path.name]), path.parent)[0]


def whole(values, dtype=np.uint16):
    return np.rint(values).astype(dtype)


def table(values):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(values), 0, 12])
    item.add_new("LUTData", "US", values.tolist())
    return [item]


HOUNSFIELD = {"RescaleSlope": 2, "RescaleIntercept": -1024}
FORMS = {
    "8 bits": (SHOWN, 8, {}),
    "12 of 16 bits": (whole(4095 * LEVEL), 12, {}),
    "signed": (whole(4095 * LEVEL - 2048, np.int16), 12, {}),
    "16 bits stated and 10 used": (whole(1023 * LEVEL), 16, {}),
    "MONOCHROME1": (whole(1023 * (1 - LEVEL)), 10, {"kind": "MONOCHROME1"}),
    "inverted once": (255 - SHOWN, 8, {"kind": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}),
    "rescaled": (whole(4095 * LEVEL), 12, HOUNSFIELD),
    "the first window, after the rescale": (
        whole(512 + 255 * LEVEL),
        12,
        HOUNSFIELD | {"WindowCenter": [255.5, 0], "WindowWidth": [511, 4000]},
    ),
    "a window, then inverted": (
        whole(1255 - 255 * LEVEL),
        14,
        {"kind": "MONOCHROME1", "WindowCenter": 1128, "WindowWidth": 256},
    ),
    "a table": (255 - SHOWN, 8, {"VOILUTSequence": table(whole(4095 * (1 - LEVEL.ravel())))}),
    "compressed": (whole(4095 * LEVEL), 12, {"compress": True}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_grey_image_gives_what_a_viewer_shows(form, tmp_path):
    pixels, bits, tags = FORMS[form]
    write(tmp_path / "IM0001", pixels, bits, **tags)
    np.testing.assert_array_equal(read(tmp_path / "IM0001"), SHOWN, strict=True)


def test_an_overlay_in_the_unused_bits_is_not_part_of_the_picture(tmp_path):
    file = write(tmp_path / "a.dcm", whole(4095 * LEVEL), 12)
    file.PixelData = (whole(4095 * LEVEL) | 0x8000).tobytes()
    file.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    np.testing.assert_array_equal(read(tmp_path / "a.dcm"), SHOWN)


def test_colour_is_kept_and_the_column_is_found(tmp_path):
    colours = np.stack([SHOWN, SHOWN.T, 255 - SHOWN], axis=2)
    write(tmp_path / "a.DCM", colours, 8, "RGB")
    np.testing.assert_array_equal(read(tmp_path / "a.DCM"), colours)
    assert load_records(
        pd.DataFrame({"id": [1], "scan": ["a.DCM"]}), Reading(), role="new"
    ).pictures


def test_a_series_and_a_cut_file_are_named_and_their_tags_are_not(tmp_path):
    write(tmp_path / "series.dcm", np.stack([SHOWN] * 4), 8)
    write(tmp_path / "cut.dcm", SHOWN, 8)
    (tmp_path / "cut.dcm").write_bytes((tmp_path / "cut.dcm").read_bytes()[:-100])
    for name, cause in ("series.dcm", "4 frames"), ("cut.dcm", "less than expected"):
        with pytest.raises(InputError, match=f"{name}.*{cause}") as refused:
            read(tmp_path / name)
        assert "Made" not in str(refused.value)


@pytest.mark.parametrize("limit", [None, -32000])
def test_padding_is_black_and_does_not_set_the_range(tmp_path, limit):
    pixels = whole(1023 * LEVEL, np.int16)
    pixels[4, :2] = -32768, limit or -32768
    file = write(tmp_path / "a.dcm", pixels, 16)
    file.add_new("PixelPaddingValue", "SS", -32768)
    if limit:
        file.add_new("PixelPaddingRangeLimit", "SS", limit)
    file.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert np.abs(read(tmp_path / "a.dcm").squeeze() - np.where(pixels < 0, 0.0, SHOWN)).max() <= 1


@pytest.mark.skipif(get_decoder(JPEGLSLossless).is_available, reason="a decoder is installed")
def test_a_missing_decoder_is_named(tmp_path):
    file = write(tmp_path / "a.dcm", SHOWN, 8, compress=True)
    file.file_meta.TransferSyntaxUID = JPEGLSLossless
    file.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    with pytest.raises(InputError, match=r"JPEG-LS.*pip install pyjpegls"):
        read(tmp_path / "a.dcm")


def test_the_decoders_are_loaded_before_any_file_is_opened():
    """A study that selects one patient could otherwise time the import of their file's decoder."""
    program = (
        "import sys, pathlib, pandas; from protocols.records.images.pictures import ImageFiles;"
        "ImageFiles(pandas.Series([], dtype='str'), pathlib.Path()); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"pydicom", "PIL.PngImagePlugin", "PIL.JpegImagePlugin"} <= set(loaded)
