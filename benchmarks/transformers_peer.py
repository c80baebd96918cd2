"""The transformers baseline of model_speed.py. It needs torch, transformers and Pillow.

`embed STYLE CHECKPOINT...` is a timing worker. `predict STYLE CHECKPOINT... PROTOTYPES IMAGE` classifies one image by
its nearest class prototype. STYLE is a dtype, or `compiled` for float32 with each block under torch.compile.
"""

import sys
import time

import numpy as np
import torch
import transformers
from PIL import Image

_IMAGE_SIZE = 224
# The class, the pixel mean and the standard deviation of each `model_type`.
_NETWORKS = {
    "dinov2": ("Dinov2Model", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "siglip": ("SiglipVisionModel", (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}


class Network:
    """The image network in a checkpoint directory. A call maps uint8 `[B, H, W, 3]` to global vectors."""

    def __init__(self, directory: str, style: str) -> None:
        class_name, self._mean, self._std = _NETWORKS[transformers.AutoConfig.from_pretrained(directory).model_type]
        model = getattr(transformers, class_name).from_pretrained(directory, dtype=style.replace("compiled", "float32"))
        self._model = model.eval().to("cuda" if torch.cuda.is_available() else "cpu")
        for module in model.modules() if style == "compiled" else ():
            if isinstance(module, transformers.GradientCheckpointingLayer):
                module.compile(dynamic=False)

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        images = (torch.from_numpy(pixels) / 255 - torch.tensor(self._mean)) / torch.tensor(self._std)
        images = images.permute(0, 3, 1, 2).to(self._model.device, self._model.dtype)
        return self._model(images).pooler_output.float().cpu().numpy()


def run_worker(networks: list[Network]) -> None:
    """Reads an image count and a batch size from each input line, and prints the seconds that embedding takes."""
    for line in sys.stdin:
        image_count, batch_size = map(int, line.split())
        pixels = np.random.default_rng(0).integers(0, 256, (image_count, _IMAGE_SIZE, _IMAGE_SIZE, 3), np.uint8)
        start_time = time.perf_counter()
        for start in range(0, image_count, batch_size):
            for network in networks:
                network(pixels[start : start + batch_size])
        print(time.perf_counter() - start_time, flush=True)


def predict_image(networks: list[Network], prototypes_path: str, image_path: str) -> None:
    """Prints a heading, and then the path and the class index, as `setfeat_tf.predict` does."""
    image = Image.open(image_path).convert("RGB").resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BILINEAR)
    vectors = [network(np.array(image)[None])[0] for network in networks]
    scores = np.load(prototypes_path) @ vectors[-1]
    print(f"path,label\n{image_path},{scores.argmax()}", flush=True)


def main() -> None:
    task, style, *paths = sys.argv[1:]
    if task == "embed":
        run_worker([Network(directory, style) for directory in paths])
    else:
        predict_image([Network(directory, style) for directory in paths[:-2]], *paths[-2:])


if __name__ == "__main__":
    main()
