"""An image as one vector, for logistic regression and the MLP.

A backbone's responses are projected on axes learnt from the pool, and scaled to one length.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from learners.architecture import Weights
from learners.devices import CPU, choose_device, upload
from learners.images import patches
from learners.images.augmentation import jitter
from learners.images.backbones import frozen_backbone
from learners.images.features import each_alone, feature_axes
from protocols.arrays import Floats
from protocols.batches import batches
from protocols.records.images.backbones import PRETRAINED
from protocols.records.images.encoding import ImageEncoding, Images

MAX_POOL_IMAGES = 8_000
MIN_VIEWS, MAX_VIEWS_EACH = 4_000, 8
IMAGES_AT_ONCE = 64

ImageFunction = Callable[[Tensor], Tensor]


def learnt_shapes(encoding: ImageEncoding) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array that `learn_vectors` makes."""
    shapes = {}
    if encoding.backbone == "pool":
        shapes = patches.filter_shapes(encoding.colours, encoding.layers)
        blank = {name: torch.zeros(shape) for name, shape in shapes.items()}
        width = patches.responses(torch.zeros(1, *encoding.shape), blank).shape[1]
    else:
        width = PRETRAINED[encoding.backbone].width
    return shapes | {"mean": (width,), "axes": (width, encoding.features)}


def learn_vectors(pool: Images, *, seed: int, device: str) -> Weights:
    """Return the filters, if the backbone is the pool's own, and the projection to features."""
    encoding, generator, where = pool.encoding, np.random.default_rng(seed), choose_device(device)
    chosen = np.sort(generator.permutation(len(pool))[:MAX_POOL_IMAGES])
    filters, views = {}, None
    if encoding.backbone == "pool":
        parts = (pool[chosen[part]] for part in batches(len(chosen), IMAGES_AT_ONCE))
        images = torch.cat([patches.shrunk(upload(part, CPU)) for part in parts])
        filters = patches.learn_filters(images, generator)
        backbone = _backbone(encoding, filters, where)
        stacks = list(torch.split(images, IMAGES_AT_ONCE))
        seen = torch.cat([backbone(part.to(where)).cpu() for part in stacks])
        copies = min(math.ceil(MIN_VIEWS / len(images)), MAX_VIEWS_EACH)
        altered = (jitter(part.numpy(), generator) for part in stacks * copies)
        views = torch.cat([backbone(upload(part, where)).cpu() for part in altered])
    else:
        seen = torch.from_numpy(_frozen(pool, where)[chosen])
    mean = seen.mean(0)
    views = None if views is None else views.sub_(mean)
    axes = feature_axes(seen.sub_(mean), views, encoding.features, generator)
    return filters | {"mean": mean.numpy(), "axes": axes}


def vectors(images: Images, learnt: Weights, *, device: str) -> Floats:
    """Return (images, features). Each row has a mean square of 1, and depends on its image alone."""
    encoding, where = images.encoding, choose_device(device)
    if encoding.backbone == "pool":
        function = vector_function(encoding, learnt, where)
        return each_alone(function, images, encoding.features, where)
    seen = _frozen(images, where)
    return each_alone(_projection(learnt, where), seen, encoding.features, where)


def vector_function(
    encoding: ImageEncoding, learnt: Weights, device: torch.device
) -> ImageFunction:
    """Return `vectors` as a torch function of (images, colours, height, width) in [0, 1]."""
    backbone, projection = _backbone(encoding, learnt, device), _projection(learnt, device)
    return lambda images: projection(backbone(images))


def _backbone(encoding: ImageEncoding, learnt: Weights, device: torch.device) -> ImageFunction:
    if encoding.backbone != "pool":
        name = encoding.backbone
        return frozen_backbone(name, encoding.pins.get(name), device)
    names = patches.filter_shapes(encoding.colours, encoding.layers)
    filters = {name: upload(learnt[name], device) for name in names}
    return lambda images: patches.responses(images, filters)


def _projection(learnt: Weights, device: torch.device) -> ImageFunction:
    mean, axes = upload(learnt["mean"], device), upload(learnt["axes"], device)

    def project(seen: Tensor) -> Tensor:
        features = (seen - mean) @ axes
        return features / features.square().mean(1, keepdim=True).sqrt().clamp(min=1e-12)

    return project


def _frozen(images: Images, device: torch.device) -> Floats:
    """Return a pretrained backbone's responses, computed once for each image while it is loaded."""
    encoding = images.encoding
    form = encoding.shape, encoding.white, encoding.backbone, *encoding.pins.values()
    width = PRETRAINED[encoding.backbone].width
    backbone = _backbone(encoding, {}, device)  # It must load even for an empty cohort.
    return images.pictures.remembered(
        form, width, lambda new: each_alone(backbone, replace(images, pictures=new), width, device)
    )
