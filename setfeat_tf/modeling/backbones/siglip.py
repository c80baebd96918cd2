"""The image tower of SigLIP (Zhai et al., 2023) and SigLIP 2 (Tschannen et al., 2025) as a backbone."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from setfeat_tf.modeling.backbones.backbone import TextSource
from setfeat_tf.modeling.backbones.shared_blocks import apply_block
from setfeat_tf.modeling.backbones.transformer_layers import AttentionPooling, TransformerArchitecture
from setfeat_tf.modeling.backbones.vision_transformer import GlobalOutput, VisionTransformer
from setfeat_tf.modeling.preprocessing import Preprocessing
from setfeat_tf.modeling.registry import register_serializable


@register_serializable
class SiglipBackbone(VisionTransformer):
    """A SigLIP image tower. `create_backbone("siglip2-base")` returns one with pretrained weights.

    Its outputs are the patches of blocks 8, 9 and 11 after the final layer normalization, and the pooled vector, which
    is the one that SigLIP compares with text.

    Args:
        architecture: The network's sizes.
        preprocessing: As in `Backbone`.
        text_source: The fields of the checkpoint's `TextSource`, if it has a text tower.
    """

    model_type = "siglip"
    has_class_token = False

    def __init__(
        self,
        architecture: TransformerArchitecture,
        preprocessing: Preprocessing | None = None,
        text_source: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(architecture, preprocessing, **kwargs)
        self.text_source = TextSource(*text_source) if text_source else None
        self.pooling = AttentionPooling(architecture, name="pooling", dtype=self.dtype_policy)
        self.pooling.trainable = self.trainable

    def compute_global_output(self, tokens: tf.Tensor) -> GlobalOutput:
        return GlobalOutput(*self.pooling(self.final_norm(apply_block(self.blocks[-1], tokens))))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "text_source": list(self.text_source or ())}
