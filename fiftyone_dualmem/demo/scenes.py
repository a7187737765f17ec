"""Rendering of synthetic landscapes with objects."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb

import numpy as np
from PIL import Image, ImageDraw

from fiftyone_dualmem.core.arrays import FloatArray
from fiftyone_dualmem.core.geometry import compute_intersection

SIZE = (512, 384)
_SUPERSAMPLING = 2  # anti-aliases the edges
_MAX_POSITION_ATTEMPTS = 30

# A shape is (aspect ratio, whether it is in the sky, parts). A part is (ImageDraw method, points in percent of the
# shape's box, fill color), where "" means the instance's random color.
Part = tuple[str, tuple[int, ...], str]
SHAPES: dict[str, tuple[float, bool, list[Part]]] = {
    "car": (2.0, False, [
        ("polygon", (0, 80, 0, 45, 20, 38, 32, 0, 68, 0, 82, 38, 100, 48, 100, 80), ""),
        ("polygon", (27, 38, 36, 9, 64, 9, 74, 38), "#d7eefa"),
        ("ellipse", (12, 60, 32, 100), "#222"), ("ellipse", (68, 60, 88, 100), "#222"),
    ]),
    "house": (1.0, False, [
        ("rectangle", (10, 42, 90, 100), ""), ("polygon", (0, 45, 50, 0, 100, 45), "#7a3b2e"),
        ("rectangle", (22, 62, 42, 100), "#4b3423"), ("rectangle", (56, 58, 78, 78), "#fdf3c4"),
    ]),
    "tree": (0.7, False, [
        ("rectangle", (42, 70, 58, 100), "#5d4024"), ("polygon", (0, 80, 50, 25, 100, 80), "#1f6b3a"),
        ("polygon", (14, 48, 50, 0, 86, 48), "#2a7f46"),
    ]),
    "balloon": (0.7, True, [
        ("polygon", (14, 54, 86, 54, 58, 84, 42, 84), ""), ("ellipse", (0, 0, 100, 70), ""),
        ("ellipse", (34, 0, 66, 74), "#fff6dd"), ("rectangle", (40, 88, 60, 100), "#6b4a2b"),
    ]),
    "kite": (0.7, True, [
        ("polygon", (50, 0, 100, 32, 50, 78, 0, 32), ""), ("polygon", (50, 0, 100, 32, 50, 32), "#fff6dd"),
        ("polygon", (50, 78, 0, 32, 50, 32), "#fff6dd"), ("polygon", (50, 78, 62, 90, 42, 100, 56, 90), "#333"),
    ]),
    "mushroom": (1.0, False, [
        ("rectangle", (37, 45, 63, 100), "#f3e7cf"), ("ellipse", (0, 0, 100, 58), "#cf3227"),
        ("ellipse", (20, 16, 36, 30), "#fff"), ("ellipse", (48, 8, 62, 20), "#fff"),
        ("ellipse", (64, 28, 80, 42), "#fff"),
    ]),
    "traffic cone": (0.8, False, [
        ("polygon", (43, 0, 57, 0, 84, 90, 16, 90), "#f47b20"), ("polygon", (33, 34, 67, 34, 73, 54, 27, 54), "#fff"),
        ("rectangle", (0, 88, 100, 100), "#c85a10"),
    ]),
    "snowman": (0.6, False, [
        ("ellipse", (0, 44, 100, 100), "#fafcff"), ("ellipse", (20, 16, 80, 52), "#fafcff"),
        ("rectangle", (30, 0, 70, 20), "#222"), ("rectangle", (22, 46, 78, 53), ""),
        ("polygon", (48, 32, 84, 36, 48, 39), "#f47b20"), ("ellipse", (45, 66, 55, 72), "#222"),
    ]),
    "flower": (0.6, False, [
        ("rectangle", (46, 40, 54, 100), "#2f7d32"), ("ellipse", (30, 0, 70, 26), ""), ("ellipse", (0, 16, 42, 42), ""),
        ("ellipse", (58, 16, 100, 42), ""), ("ellipse", (30, 34, 70, 60), ""), ("ellipse", (35, 20, 65, 39), "#ffd43b"),
    ]),
}  # fmt: skip
_CLUTTER_ELLIPSES = ((0, 35, 45, 100), (22, 0, 72, 90), (52, 28, 100, 100))


def draw_scene(
    rng: np.random.Generator, known_classes: Sequence[str]
) -> tuple[Image.Image, list[tuple[str, FloatArray]], list[FloatArray]]:
    """Return the image, the (label, xyxy) of its objects, and the xyxy boxes of its clouds and bushes."""
    width, height = SIZE
    horizon = rng.uniform(150, 210)
    sky_hue = rng.uniform(0.53, 0.62)
    ground_hue = rng.uniform(0.16, 0.33)
    gradient = np.linspace(0, 1, height * _SUPERSAMPLING)[:, None, None]
    canvas = np.array(_to_rgb(sky_hue, 0.55, 0.9)) * (1 - gradient) + np.array(_to_rgb(sky_hue, -0.1, 0.9)) * gradient
    image = Image.fromarray(canvas.astype(np.uint8)).resize((width * _SUPERSAMPLING, height * _SUPERSAMPLING))
    draw = ImageDraw.Draw(image)
    xs = np.linspace(0, width, 64)
    for hill_index in range(3):
        ys = horizon + 45 * hill_index + 16 * np.sin(xs / rng.uniform(50, 120) + rng.uniform(0, 6))
        outline = np.array([*zip(xs, ys, strict=True), (width, height), (0, height)]) * _SUPERSAMPLING
        draw.polygon(outline.ravel().tolist(), _to_rgb(ground_hue, 0.35 + 0.1 * hill_index, 0.75 - 0.07 * hill_index))

    occupied_boxes: list[FloatArray] = []

    def draw_shape(
        aspect: float, is_in_sky: bool, parts: list[Part], color: tuple[int, ...], shape_height: float
    ) -> FloatArray | None:
        """Draw at a random unoccupied position, and return the box. Return None if no attempt finds one."""
        for _ in range(_MAX_POSITION_ATTEMPTS):
            left = rng.uniform(2, width - shape_height * aspect - 2)
            bottom = (
                rng.uniform(shape_height + 2, max(horizon - 15, shape_height + 3))
                if is_in_sky
                else rng.uniform(horizon + 30, 380)
            )
            box = np.array([left, bottom - shape_height, left + shape_height * aspect, bottom])
            if not any(compute_intersection(box, other) for other in occupied_boxes):
                for shape, points, fill in parts:
                    corners = box[:2] + np.reshape(points, (-1, 2)) / 100 * (box[2:] - box[:2])
                    getattr(draw, shape)((corners * _SUPERSAMPLING).ravel().tolist(), fill or color)
                occupied_boxes.append(box)
                return box
        return None

    novel_classes = [name for name in SHAPES if name not in known_classes]
    objects = []
    for name in [*rng.choice(known_classes, 2), *rng.choice(novel_classes, 2)]:
        shape_height = rng.uniform(70, 120) if name in known_classes else np.exp(rng.uniform(np.log(26), np.log(125)))
        aspect, is_in_sky, parts = SHAPES[name]
        color = _to_rgb(rng.random(), 0.7, 0.85)
        box = draw_shape(aspect, is_in_sky, parts, color, shape_height / max(aspect, 1))
        if box is not None:
            objects.append((str(name), box))
    clutter_parts: list[Part] = [("ellipse", points, "") for points in _CLUTTER_ELLIPSES]
    cloud = (True, (250, 252, 255))
    bush = (False, _to_rgb(ground_hue, 0.6, 0.45))
    clutter = [
        draw_shape(2.0, is_in_sky, clutter_parts, color, rng.uniform(18, 48))
        for is_in_sky, color in (cloud, bush, cloud, bush)
    ]
    noisy_pixels = np.asarray(image.reduce(_SUPERSAMPLING)) + rng.normal(0, 3, (height, width, 1))
    return (
        Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8)),
        objects,
        [box for box in clutter if box is not None],
    )


def _to_rgb(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in hsv_to_rgb(hue, saturation, value))
