"""Access to the real DINOv2 weights, for the tests that need them."""

import pytest

from setfeat_tf.errors import UserError
from setfeat_tf.modeling.backbones.dinov2_hub import fetch_model_directory


def fetch_or_skip(name):
    """Returns the directory of a named DINOv2 model. Skips the test if it is not cached and the hub is unreachable."""
    try:
        return fetch_model_directory(name)
    except UserError as error:
        pytest.skip(str(error))
