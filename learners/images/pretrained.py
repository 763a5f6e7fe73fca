"""The forward passes of frozen networks, written against the names in their published weights.

Each maps normalised (images, 3, height, width) to its last layer's responses. timm has them too,
but it needs a torchvision that was built for the very same torch.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

CONVNEXT_DEPTHS = (3, 3, 9, 3)
DINOV2_LAYERS, DINOV2_HEADS, DINOV2_PATCH = 12, 6, 14
LAYER_NORM_EPSILON = 1e-6


@dataclass(frozen=True)
class Layers:
    """The weights whose names begin with `prefix`, and the layers that they make."""

    weights: dict[str, Tensor]
    prefix: str = ""

    def __getitem__(self, name: str) -> Tensor:
        return self.weights[self.prefix + name]

    def within(self, name: str) -> Self:
        return type(self)(self.weights, f"{self.prefix}{name}.")

    def conv(self, name: str, maps: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
        weight, bias = self[f"{name}.weight"], self.weights.get(f"{self.prefix}{name}.bias")
        groups = maps.shape[1] // weight.shape[1]
        return functional.conv2d(maps, weight, bias, stride, padding, groups=groups)

    def linear(self, name: str, rows: Tensor) -> Tensor:
        return functional.linear(rows, self[f"{name}.weight"], self[f"{name}.bias"])

    def batch_norm(self, name: str, maps: Tensor) -> Tensor:
        own = self.within(name)
        statistics = own["running_mean"], own["running_var"]
        return functional.batch_norm(maps, *statistics, own["weight"], own["bias"])

    def layer_norm(self, name: str, rows: Tensor, axis: int = -1) -> Tensor:
        weight, bias, rows = self[f"{name}.weight"], self[f"{name}.bias"], rows.movedim(axis, -1)
        normed = functional.layer_norm(rows, weight.shape, weight, bias, LAYER_NORM_EPSILON)
        return normed.movedim(-1, axis)

    def mlp(self, rows: Tensor) -> Tensor:
        return self.linear("mlp.fc2", functional.gelu(self.linear("mlp.fc1", rows)))


def resnet18(layers: Layers, images: Tensor) -> Tensor:
    """He, Zhang, Ren and Sun 2016."""
    maps = layers.batch_norm("bn1", layers.conv("conv1", images, 2, 3)).relu()
    maps = functional.max_pool2d(maps, 3, 2, 1)
    for stage in range(1, 5):
        for place in range(2):
            block, stride = (
                layers.within(f"layer{stage}.{place}"),
                2 if stage > 1 and place == 0 else 1,
            )
            change = block.batch_norm("bn1", block.conv("conv1", maps, stride, 1)).relu()
            change = block.batch_norm("bn2", block.conv("conv2", change, 1, 1))
            if stride > 1:
                maps = block.batch_norm("downsample.1", block.conv("downsample.0", maps, stride))
            maps = (maps + change).relu()
    return maps.mean((2, 3))


def convnext_tiny(layers: Layers, images: Tensor) -> Tensor:
    """Liu, Mao, Wu, Feichtenhofer, Darrell and Xie 2022."""
    maps = layers.layer_norm("stem.1", layers.conv("stem.0", images, 4), 1)
    for number, depth in enumerate(CONVNEXT_DEPTHS):
        stage = layers.within(f"stages.{number}")
        if number:
            maps = stage.conv("downsample.1", stage.layer_norm("downsample.0", maps, 1), 2)
        for place in range(depth):
            block = stage.within(f"blocks.{place}")
            rows = block.layer_norm("norm", block.conv("conv_dw", maps, 1, 3).movedim(1, -1))
            maps = maps + (block["gamma"] * block.mlp(rows)).movedim(-1, 1)
    return layers.layer_norm("head.norm", maps.mean((2, 3)))


def dinov2_small(layers: Layers, images: Tensor) -> Tensor:
    """Oquab et al. 2024. The response is the class token."""
    first = layers.within("embeddings")
    maps = first.conv("patch_embeddings.projection", images, DINOV2_PATCH)
    places = first["position_embeddings"]
    side = math.isqrt(places.shape[1] - 1)
    grid = places[:, 1:].mT.reshape(1, -1, side, side)
    maps = maps + functional.interpolate(grid, maps.shape[2:], mode="bicubic")
    token = (first["cls_token"] + places[:, :1]).expand(maps.shape[0], -1, -1)
    rows = torch.cat([token, maps.flatten(2).mT], 1)
    for number in range(DINOV2_LAYERS):
        block = layers.within(f"encoder.layer.{number}")
        normed = block.layer_norm("norm1", rows)
        query, key, value = (
            block.linear(f"attention.attention.{name}", normed)
            .reshape(*rows.shape[:2], DINOV2_HEADS, -1)
            .transpose(1, 2)
            for name in ("query", "key", "value")
        )
        mixed = (
            functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        )
        rows = rows + block["layer_scale1.lambda1"] * block.linear("attention.output.dense", mixed)
        rows = rows + block["layer_scale2.lambda1"] * block.mlp(block.layer_norm("norm2", rows))
    return layers.layer_norm("layernorm", rows[:, 0])


FORWARD_PASSES = {each.__name__: each for each in (resnet18, convnext_tiny, dinov2_small)}
