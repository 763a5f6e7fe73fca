"""Images, which a network reads as pixels, and a linear model as features learnt on the pool."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from learners.examples import Augment
from learners.images.augmentation import flip_and_rotate
from learners.images.vectors import learn_vectors, learnt_shapes, vectors
from learners.modalities.modality import DISTINCT_MADE_UP, Modality, Scrutiny, Static
from learners.specs import ModelSpec, Shapes, Weights
from protocols.arrays import Floats, Ints, Rows
from protocols.records.encode.study import pictures_of
from protocols.records.faults import CheckResult
from protocols.records.images.encoding import ImageEncoding
from protocols.records.images.fitting import cropped_images, image_faults
from protocols.records.images.pictures import Pictures
from protocols.records.records import Records


class Images(Modality):
    @property
    def images(self) -> ImageEncoding:
        assert self.encoding.images
        return self.encoding.images

    def check(self, records: Records, scrutiny: Scrutiny) -> CheckResult:
        images, pictures = self.images, pictures_of(records)
        return CheckResult(
            image_faults(images, pictures, files=scrutiny.files, every=scrutiny.every_image),
            cropped_images(images, pictures, records.source) if scrutiny.doubts else [],
        )

    def contents(self, records: Records, rows: Ints) -> Iterable[bytes]:
        images = self.images.rows(pictures_of(records), lenient=True)
        return [image.tobytes() for image in images[rows]]

    def made_up(self, records: Records, generator: np.random.Generator) -> Records:
        shape = DISTINCT_MADE_UP, self.images.height, self.images.width, self.images.colours
        stack = generator.integers(256, size=shape, dtype=np.uint8)
        return replace(records, pictures=Pictures.repeating(stack, len(records)))

    def learn(self, pool: Records, seed: int) -> Weights:
        return learn_vectors(self.images.rows(pictures_of(pool)), seed=seed, device=self.device)

    def learnt_shapes(self) -> Shapes:
        return learnt_shapes(self.images)

    def learnt_features(self, records: Records, *, lenient: bool = False) -> Floats:
        images = self.images.rows(pictures_of(records), lenient=lenient)
        return vectors(images, self.learnt, device=self.device)

    def network_shape(self, spec: ModelSpec) -> tuple[int, ...]:
        return self.images.shape

    def network_inputs(
        self, records: Records, spec: ModelSpec, static: Static, *, lenient: bool
    ) -> Rows:
        return self.images.rows(pictures_of(records), lenient=lenient)

    def augmentation(self, spec: ModelSpec) -> Augment | None:
        wanted = spec.augments if self.images.augment is None else self.images.augment
        return flip_and_rotate if wanted else None
