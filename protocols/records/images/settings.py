"""What a study says about its images."""

from typing import Annotated, Literal

from pydantic import Field

from protocols.sections import ColumnName, Flag, Section

Backbone = Literal["pool", "densenet121", "resnet18", "convnext_tiny", "dinov2_small"]
Pins = dict[str, Annotated[str, Field(pattern="^[0-9a-f]{64}$")]]
SMALLEST_SIDE, LARGEST_SIDE = 16, 1_024


class ImageSettings(Section):
    image_column: ColumnName = None
    """The column of paths to PNG, JPEG or DICOM files. By default, the one that holds such paths."""
    image_size: Annotated[int | None, Flag("PIXELS")] = Field(
        default=None, ge=SMALLEST_SIDE, le=LARGEST_SIDE
    )
    """The side to scale and crop to. By default the pool's own, up to 256."""
    backbone: Backbone = "pool"
    """What logistic and mlp read: features learnt on the pool, or a frozen network's."""
    augment: bool | None = None
    """Whether networks train on mirrored and rotated images. By default only densenet121 does."""
