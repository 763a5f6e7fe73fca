"""What a study may read beside a table's cells, by the name of its part of the `Encoding`."""

from learners.modalities.modality import Modality
from protocols.catalogue import Catalogue

MODALITIES = Catalogue[type[Modality]](
    {
        "events": "learners.modalities.events:Events",
        "images": "learners.modalities.images:Images",
        "arrays": "learners.modalities.arrays:Arrays",
        "tokens": "learners.modalities.tokens:Tokens",
    }
)
