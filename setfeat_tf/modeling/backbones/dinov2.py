"""DINOv2 (Oquab et al., 2023) as a backbone."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from setfeat_tf.errors import UserError
from setfeat_tf.modeling.backbones.backbone import Backbone, BackboneOutput
from setfeat_tf.modeling.backbones.dinov2_layers import (
    ClassTokenBlock,
    Dinov2Architecture,
    PatchEmbedding,
    TokenNormalization,
    TransformerBlock,
)
from setfeat_tf.modeling.backbones.dinov2_mappers import PoolingMappers
from setfeat_tf.modeling.preprocessing import Preprocessing
from setfeat_tf.modeling.registry import register_serializable

_PATCH_BLOCKS_OF_12 = (8, 9, 11)
_CENTRAL_OUTPUT_INDICES = (1, 2)


@register_serializable
class Dinov2Backbone(Backbone):
    """A DINOv2 vision transformer. `create_backbone("dinov2-small")` returns one with pretrained weights.

    It has four float32 outputs, each after the final layer normalization: the patches of blocks 8, 9 and 11 as
    feature maps, and the class token of block 12 as `[B, 1, width]`. The block numbers scale with other depths. The
    default mappers start as the mean patch of the first output, the means of the central patches of the next two,
    and the class token.

    Args:
        architecture: The network's sizes.
        preprocessing: As in `Backbone`.
    """

    def __init__(
        self, architecture: Dinov2Architecture, preprocessing: Preprocessing | None = None, **kwargs: Any
    ) -> None:
        super().__init__(preprocessing, **kwargs)
        self.architecture = architecture
        block_count = architecture.block_count
        self.patch_blocks = tuple(number * block_count // 12 for number in _PATCH_BLOCKS_OF_12)
        self.validate_image_size(self.preprocessing.image_size)
        self.embedding = PatchEmbedding(architecture, name="embedding", dtype=self.dtype_policy)
        block_types = [TransformerBlock] * (block_count - 1) + [ClassTokenBlock]
        self.blocks = [
            block_type(architecture, name=f"block{number}", dtype=self.dtype_policy)
            for number, block_type in enumerate(block_types, 1)
        ]
        self.final_norm = TokenNormalization(architecture, name="final_norm")
        self.built = True
        self.trainable = kwargs.get("trainable", True)  # Propagates to the new layers.

    def compute_features(self, images: tf.Tensor, training: bool) -> list[tf.Tensor]:
        hidden_states = self._compute_hidden_states(images)
        class_token, _ = self.blocks[-1](hidden_states[-1])
        map_shape = [-1, *self._get_grid_shape(images), self.architecture.width]
        patches = [self.final_norm(hidden_states[number][:, 1:]) for number in self.patch_blocks]
        return [*(tf.reshape(tokens, map_shape) for tokens in patches), self.final_norm(class_token)]

    def compute_class_attention(self, pixels: tf.Tensor) -> tf.Tensor:
        """Returns the class token's attention to the patches in the last block, averaged over the heads.

        Args:
            pixels: RGB `[B, H, W, 3]`, from 0 to 255.

        Returns:
            Float32 `[B, H // patch_size, W // patch_size]`.
        """
        hidden_states = self._compute_hidden_states(self.preprocessing.normalize(pixels))
        _, attention_weights = self.blocks[-1](hidden_states[-1])
        patch_weights = tf.reduce_mean(tf.cast(attention_weights[:, :, 1:], tf.float32), 1)
        return tf.reshape(patch_weights, [-1, *self._get_grid_shape(pixels)])

    def get_outputs(self) -> list[BackboneOutput]:
        width = self.architecture.width
        feature_maps = [BackboneOutput(f"block{number}", (None, None, None, width)) for number in self.patch_blocks]
        return [*feature_maps, BackboneOutput("class_token", (None, 1, width))]

    def get_default_layout(self) -> tuple[int, ...]:
        return (1, 1, 1, 1)

    def get_class_token_index(self, layout: Sequence[int]) -> int | None:
        """Returns the index in the set of the first vector that is made from the class token, if there is one."""
        return sum(layout[:-1]) if layout[-1] or not any(layout) else None

    def validate_image_size(self, image_size: int) -> None:
        if image_size < self.architecture.patch_size:
            raise UserError(
                f"`image_size` must be at least the patch size, {self.architecture.patch_size}. "
                f"Received: image_size={image_size}"
            )

    def build_mappers(self, output_index: int, layout: Sequence[int]) -> keras.layers.Layer:
        mappers = PoolingMappers(
            layout[output_index],
            self.architecture.width,
            central=output_index in _CENTRAL_OUTPUT_INDICES,
            name=f"mappers{output_index + 1}",
            dtype="float32",
        )
        mappers.build(self.get_outputs()[output_index].shape)
        return mappers

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "architecture": dataclasses.asdict(self.architecture)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config({**config, "architecture": Dinov2Architecture(**config["architecture"])})

    def _compute_hidden_states(self, images: tf.Tensor) -> list[tf.Tensor]:
        """Returns the embedding and the output of every block but the last, so that the index is the block number."""
        hidden_states = [self.embedding(images)]
        for block in self.blocks[:-1]:
            hidden_states.append(block(hidden_states[-1]))
        return hidden_states

    def _get_grid_shape(self, images: tf.Tensor) -> list[int]:
        return [size // self.architecture.patch_size for size in images.shape[1:3]]
