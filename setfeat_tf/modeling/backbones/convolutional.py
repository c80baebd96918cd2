"""The paper's backbones: SetFeat4 and SetFeat12."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from setfeat_tf.config.model import Architecture
from setfeat_tf.modeling.backbones.backbone import Backbone, BackboneOutput
from setfeat_tf.modeling.mappers import ConvolutionalMappers, LinearMappers
from setfeat_tf.modeling.preprocessing import Preprocessing
from setfeat_tf.modeling.registry import register_serializable
from setfeat_tf.modeling.stages import PlainStage, ResidualStage


@register_serializable
class ConvolutionalBackbone(Backbone):
    """A stack of plain or residual stages, with one output for each. It takes any image size from 16.

    Args:
        architecture: The stage type, the widths and the mapper type.
        preprocessing: As in `Backbone`.
        stage_count: Builds and computes only this many stages, since stages after the last mapper get no gradient.
    """

    def __init__(
        self,
        architecture: Architecture,
        preprocessing: Preprocessing | None = None,
        stage_count: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(preprocessing, **kwargs)
        self.architecture = architecture
        stage_type = PlainStage if architecture.stage == "plain" else ResidualStage
        self.stages = []
        shape: Any = (None, None, None, 3)
        for output in self.get_outputs()[:stage_count]:
            stage = stage_type(output.shape[-1], name=output.name, dtype=self.dtype_policy)
            stage.build(shape)
            self.stages.append(stage)
            shape = output.shape
        self.built = True
        self.trainable = kwargs.get("trainable", True)  # Propagates to the new layers.

    def compute_features(self, images: tf.Tensor, training: bool) -> list[tf.Tensor]:
        feature_maps = [images]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1], training=training))
        return feature_maps[1:]

    def get_outputs(self) -> list[BackboneOutput]:
        widths = enumerate(self.architecture.widths, 1)
        return [BackboneOutput(f"stage{number}", (None, None, None, width)) for number, width in widths]

    def build_mappers(self, output_index: int, layout: Sequence[int]) -> keras.layers.Layer:
        arguments: dict[str, Any] = {
            "count": layout[output_index],
            "dim": self.architecture.widths[-1],
            "name": f"mappers{output_index + 1}",
            "dtype": self.dtype_policy,
        }
        mappers: keras.layers.Layer
        if self.architecture.mapper == "linear":
            mappers = LinearMappers(**arguments)
        else:
            mappers = ConvolutionalMappers(**arguments, residual=self.architecture.mapper == "convolutional_residual")
        mappers.build(self.get_outputs()[output_index].shape)
        return mappers

    def get_config(self) -> dict[str, Any]:
        architecture = dataclasses.asdict(self.architecture)
        return {**super().get_config(), "architecture": architecture, "stage_count": len(self.stages)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config({**config, "architecture": parse_architecture(config["architecture"])})


def parse_architecture(config: dict[str, Any]) -> Architecture:
    """Builds an `Architecture` from its JSON form."""
    return Architecture(config["stage"], tuple(config["widths"]), config["mapper"])
