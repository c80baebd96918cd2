"""What the pretrained vision transformers share: their outputs and their mappers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import keras
import tensorflow as tf

from setfeat_tf.errors import UserError
from setfeat_tf.modeling.backbones.backbone import Backbone, BackboneOutput, VectorSpec
from setfeat_tf.modeling.backbones.pooling_mappers import PoolingMappers
from setfeat_tf.modeling.backbones.shared_blocks import apply_block
from setfeat_tf.modeling.backbones.transformer_layers import (
    PatchEmbedding,
    TokenNormalization,
    TransformerArchitecture,
    TransformerBlock,
)
from setfeat_tf.modeling.preprocessing import Preprocessing

_PATCH_BLOCKS_OF_12 = (8, 9, 11)
_CENTRAL_OUTPUT_INDICES = (1, 2)


class GlobalOutput(NamedTuple):
    """A network's summary of each image, `[B, 1, width]`, and its attention to the tokens, `[B, heads, T]`."""

    vector: tf.Tensor
    attention_weights: tf.Tensor


class VisionTransformer(Backbone):
    """A pretrained vision transformer. A subclass implements `compute_global_output`.

    It has four float32 outputs: the patches of blocks 8, 9 and 11 as feature maps, each after the final layer
    normalization, and the global vector as `[B, 1, width]`. The block numbers scale with depths other than 12. The
    default mappers start as the mean patch of the first output, the means of the central patches of the next two,
    and the global vector.

    Args:
        architecture: The network's sizes.
        preprocessing: As in `Backbone`.
    """

    model_type: ClassVar[str]
    has_class_token: ClassVar[bool]
    has_class_attention = True

    def __init__(
        self, architecture: TransformerArchitecture, preprocessing: Preprocessing | None = None, **kwargs: Any
    ) -> None:
        super().__init__(preprocessing, **kwargs)
        self.architecture = architecture
        self.patch_blocks = tuple(number * architecture.block_count // 12 for number in _PATCH_BLOCKS_OF_12)
        self.validate_image_size(self.preprocessing.image_size)
        self.embedding = PatchEmbedding(architecture, self.has_class_token, name="embedding", dtype=self.dtype_policy)
        self.blocks = [
            TransformerBlock(architecture, name=f"block{index + 1}", dtype=self.dtype_policy)
            for index in range(architecture.block_count)
        ]
        self.final_norm = TokenNormalization(architecture, name="final_norm")
        self.built = True
        self.trainable = kwargs.get("trainable", True)  # Propagates to the new layers.

    def compute_global_output(self, tokens: tf.Tensor) -> GlobalOutput:
        """Computes the rest of the network from `tokens`, the input of its last block."""
        raise NotImplementedError

    def compute_features(self, images: tf.Tensor, training: bool) -> list[tf.Tensor]:
        hidden_states = self._compute_hidden_states(images)
        map_shape = [-1, *self._get_grid_shape(images), self.architecture.width]
        patches = [
            self.final_norm(hidden_states[number][:, int(self.has_class_token) :]) for number in self.patch_blocks
        ]
        global_vector = self.compute_global_output(hidden_states[-1]).vector
        return [*(tf.reshape(tokens, map_shape) for tokens in patches), global_vector]

    def compute_class_attention(self, pixels: tf.Tensor) -> tf.Tensor:
        hidden_states = self._compute_hidden_states(self.preprocessing.normalize(pixels))
        attention_weights = self.compute_global_output(hidden_states[-1]).attention_weights
        patch_weights = tf.reduce_mean(tf.cast(attention_weights[:, :, int(self.has_class_token) :], tf.float32), 1)
        return tf.reshape(patch_weights, [-1, *self._get_grid_shape(pixels)])

    def get_outputs(self) -> list[BackboneOutput]:
        width = self.architecture.width
        feature_maps = [BackboneOutput(f"block{number}", (None, None, None, width)) for number in self.patch_blocks]
        return [*feature_maps, BackboneOutput("class_token" if self.has_class_token else "pooled", (None, 1, width))]

    def get_default_layout(self) -> tuple[int, ...]:
        return (1, 1, 1, 1)

    def get_pooling_layout(self) -> tuple[int, ...]:
        return self.get_default_layout()

    def get_vector_specs(self) -> list[VectorSpec]:
        roles = ("patch", "patch", "patch", "global")
        return [VectorSpec(self.model_type, role, self.architecture.width) for role in roles]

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
        return super().from_config({**config, "architecture": TransformerArchitecture(**config["architecture"])})

    def _compute_hidden_states(self, images: tf.Tensor) -> list[tf.Tensor]:
        """Returns the embedding and the output of every block but the last, so that the index is the block number."""
        hidden_states = [self.embedding(images)]
        for block in self.blocks[:-1]:
            hidden_states.append(apply_block(block, hidden_states[-1]))
        return hidden_states

    def _get_grid_shape(self, images: tf.Tensor) -> list[int]:
        return [size // self.architecture.patch_size for size in images.shape[1:3]]
