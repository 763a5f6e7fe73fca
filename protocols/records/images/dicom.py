"""A DICOM file as a viewer would show it. Nothing but the picture is returned."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, dcmread
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import (
    apply_color_lut,
    apply_modality_lut,
    apply_voi,
    apply_windowing,
)
from pydicom.uid import JPEGLSTransferSyntaxes

from protocols.arrays import Bools, Floats
from protocols.errors import InputError

WHITE = 255
CONTAINER_BITS, MIN_USED_SHARE = 16, 0.25


def read_dicom(path: Path) -> NDArray[np.uint8]:
    """Return (height, width) or (height, width, 3) pixels, from black at 0 to white at 255."""
    try:
        with np.errstate(all="ignore"):
            _check_decoder(file := dcmread(path), path)
            shown = np.nan_to_num(_shown(file)).clip(0, 1)
        return np.asarray(np.rint(WHITE * shown), np.uint8)
    except InputError:
        raise
    except Exception as error:  # pydicom and its decoders raise many kinds for a damaged file.
        raise InputError(
            f"{path} cannot be read as a DICOM image ({' '.join(str(error).split())}). Replace it, "
            "or remove its row."
        ) from None


def _check_decoder(file: Dataset, path: Path) -> None:
    syntax = file.file_meta.TransferSyntaxUID
    if syntax.is_compressed and not get_decoder(syntax).is_available:
        package = "pyjpegls" if syntax in JPEGLSTransferSyntaxes else "python-gdcm"
        package = "pylibjpeg pylibjpeg-openjpeg" if "2000" in syntax.name else package
        raise InputError(
            f"{path} is stored as {syntax.name}, which needs a decoder: pip install {package}"
        )


def _shown(file: Dataset) -> Floats:
    if "PixelData" not in file:
        raise ValueError("it holds no pixels")
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it holds {frames} frames, and a record has one image")
    if file.Rows * file.Columns > (Image.MAX_IMAGE_PIXELS or np.inf):
        raise ValueError(f"{file.Rows}×{file.Columns} pixels are too many")
    kind, stored = file.PhotometricInterpretation, file.pixel_array
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(stored, file)[..., :3]
        if not file.original_encoding[1] and "RedPaletteColorLookupTableData" in file:
            colours = colours.byteswap()  # pydicom reads a big-endian palette as little-endian.
        return np.asarray(colours / np.iinfo(colours.dtype).max)
    if stored.ndim == 3:
        return np.asarray(stored / (2**file.BitsStored - 1))
    padding = _padding(stored, file)
    values, black, white = _grey_levels(stored, padding, file)
    grey = (values.astype(np.float32) - black) / (white - black)
    inverted = kind == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE"
    return np.where(padding, 0, 1 - grey if inverted else grey)


def _padding(stored: NDArray[np.integer], file: Dataset) -> Bools:
    """Return the pixels that are no part of the picture, by PS3.3 C.7.5.1.1.2."""
    if (value := file.get("PixelPaddingValue")) is None:
        return np.zeros(stored.shape, bool)
    limit = file.get("PixelPaddingRangeLimit")
    # Many files state a negative value as an unsigned one.
    low, high = np.sort(np.array([value, value if limit is None else limit]).astype(stored.dtype))
    return np.asarray((low <= stored) & (stored <= high))


def _grey_levels(
    stored: NDArray[np.integer], padding: Bools, file: Dataset
) -> tuple[Floats, float, float]:
    """Return the values after the rescale and the first window, and those of black and white."""
    values = apply_modality_lut(stored, file)
    if file.get("WindowCenter") is not None and file.get("WindowWidth"):
        black, white = apply_windowing(np.array([-np.inf, np.inf]), file)
        return apply_windowing(values, file), black, white
    if tables := file.get("VOILUTSequence"):
        return apply_voi(np.rint(values).astype(int), file), 0, 2 ** tables[0].LUTDescriptor[2] - 1
    levels = 2**file.BitsStored
    ends = np.array([0, levels - 1]) - (levels // 2 if file.PixelRepresentation else 0)
    picture = stored if padding.all() else stored[~padding]
    used = np.array([picture.min(), picture.max()], int)
    # Many scanners state their container's 16 bits, and use few of them.
    if file.BitsStored >= CONTAINER_BITS and 0 < np.ptp(used) < MIN_USED_SHARE * levels:
        ends = used
    if tables := file.get("ModalityLUTSequence"):
        return values, 0, 2 ** tables[0].LUTDescriptor[2] - 1
    black, white = np.sort(apply_modality_lut(ends, file))
    return values, black, white
