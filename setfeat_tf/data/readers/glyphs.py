"""The built-in data set: each class is a character, rendered in matplotlib's fonts and randomly distorted."""

import functools
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib import ft2font
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from setfeat_tf.data.split import DatasetSource, Split

_CODE_POINT_RANGES = ((0x21, 0x7E), (0xA1, 0x2AF), (0x391, 0x3E1), (0x402, 0x4E9), (0x531, 0x586), (0x10D0, 0x10F0))
_FONT_PATTERNS = ("DejaVuSans[.-]*", "DejaVuSerif[.-]*", "DejaVuSansMono*", "STIXGeneral*")
_CLASS_COUNT = 320
_IMAGES_PER_CLASS = 40
_MIN_FONT_COUNT = 8
_IMAGE_SIZE = 48
_GLYPH_SIZE = 32
_TEMPLATE_SIZE = 16
_MAX_CORRELATION = 0.85


class _Font(NamedTuple):
    face: ImageFont.FreeTypeFont
    code_points: set[int]


def create_source() -> DatasetSource:
    """Returns the source of the built-in data set."""
    return DatasetSource("glyphs", {"all": _create_split})


def _create_split() -> Split:
    characters = _select_characters()
    names = [f"U+{ord(character):04X} {character}" for character in characters for _ in range(_IMAGES_PER_CLASS)]

    def get_images() -> Iterator[np.ndarray]:
        for character in characters:
            rng = np.random.default_rng(ord(character))
            glyphs = [_render_glyph(character, font) for font in _load_fonts() if ord(character) in font.code_points]
            for index in range(_IMAGES_PER_CLASS):
                yield _distort_glyph(glyphs[index % len(glyphs)], rng)

    return Split.from_class_names(names, get_images, "glyphs", f"1, matplotlib {matplotlib.__version__}")


@functools.cache
def _load_fonts() -> list[_Font]:
    """Returns the fonts, with DejaVu Sans first."""
    directory = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    paths = [str(path) for pattern in _FONT_PATTERNS for path in directory.glob(pattern)]
    paths.sort(key=lambda path: (Path(path).name != "DejaVuSans.ttf", path))
    faces = [ImageFont.truetype(path, 48, layout_engine=ImageFont.Layout.BASIC) for path in paths]
    return [_Font(face, set(ft2font.FT2Font(path).get_charmap())) for face, path in zip(faces, paths)]


def _select_characters() -> list[str]:
    """Returns unaccented characters, except homoglyphs of earlier ones, such as Greek capitals of Latin ones."""
    fonts = _load_fonts()
    characters: list[str] = []
    templates = np.zeros((0, _TEMPLATE_SIZE**2))
    for code_point in (point for first, last in _CODE_POINT_RANGES for point in range(first, last + 1)):
        character = chr(code_point)
        is_unaccented = character.isprintable() and not unicodedata.decomposition(character)
        if not is_unaccented or sum(code_point in font.code_points for font in fonts) < _MIN_FONT_COUNT:
            continue
        thumbnail = _render_glyph(character, fonts[0]).resize((_TEMPLATE_SIZE, _TEMPLATE_SIZE))
        template = np.asarray(thumbnail, float).ravel()
        template = (template - template.mean()) / (template.std() * _TEMPLATE_SIZE)
        if (templates @ template).max(initial=0) < _MAX_CORRELATION:
            characters.append(character)
            templates = np.vstack([templates, template])
    return characters[:_CLASS_COUNT]


def _render_glyph(character: str, font: _Font) -> Image.Image:
    """Renders `character` in white on black, centered, with a long side of `_GLYPH_SIZE`."""
    canvas = Image.new("L", (128, 128))
    ImageDraw.Draw(canvas).text((32, 32), character, 255, font.face)
    glyph = canvas.crop(canvas.getbbox())
    glyph_size = [max(1, size * _GLYPH_SIZE // max(glyph.size)) for size in glyph.size]
    glyph = glyph.resize(glyph_size, Image.Resampling.BILINEAR)
    image = Image.new("L", (_IMAGE_SIZE, _IMAGE_SIZE))
    image.paste(glyph, ((_IMAGE_SIZE - glyph.width) // 2, (_IMAGE_SIZE - glyph.height) // 2))
    return image


def _distort_glyph(image: Image.Image, rng: np.random.Generator) -> np.ndarray:
    """Applies a random warp, blur, contrast and noise, and returns dark-on-light grayscale pixels."""
    corners = np.array([0, 0, 0, 1, 1, 1, 1, 0]) * _IMAGE_SIZE + rng.normal(0, 3, 8)
    warped = image.transform(image.size, Image.Transform.QUAD, tuple(corners), Image.Resampling.BILINEAR)
    coverage = np.asarray(warped.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1)))) / 255
    background = rng.uniform(200, 255)
    foreground = rng.uniform(0, 80)
    pixels = background * (1 - coverage) + foreground * coverage + rng.normal(0, 6, coverage.shape)
    return pixels.clip(0, 255).astype(np.uint8)
