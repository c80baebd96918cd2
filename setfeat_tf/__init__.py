"""SetFeat few-shot image classification.

    model = setfeat_tf.load()
    classifier = model.enroll("examples/")
    classifier.predict(["photo.jpg"])

The public names are listed in `setfeat_tf.api`. TensorFlow is imported when one of them is first used.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from setfeat_tf.errors import UserError as UserError
from setfeat_tf.runtime.tensorflow_import import import_tensorflow

if TYPE_CHECKING:
    from setfeat_tf.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # `from setfeat_tf import <submodule>` and introspection tools look here first, and must not import TensorFlow.
    is_submodule = importlib.util.find_spec(f"{__name__}.{name}") is not None
    if not is_submodule and (name == "__all__" or not name.startswith("_")):
        import_tensorflow()
        api = importlib.import_module("setfeat_tf.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
