"""A scripted judge of edits, which reads its scores from the edited image's colour."""

import io
import json
import pickle

from PIL import Image

from abreast.images import open_image
from tests.fakes.model import prompt_text


def picture(red, green=25, blue=25, size=(8, 6)):
    """An edit that gets `red` and `green` from the first call, and `blue` twice from the second."""
    return Image.new("RGB", size, (red, green, blue))


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def verdict(score, reasoning="Because."):
    return json.dumps({"reasoning": reasoning, "score": score})


def is_quality_call(request):
    return "instruction" not in prompt_text(request)


def by_colour(request):
    red, green, blue = open_image(request.images[-1]).getpixel((0, 0))
    return verdict([blue, blue] if is_quality_call(request) else [red, green])


def editscore_body(sources, edits, metas=None):
    """As EditScore's `evaluate_images` sends it."""
    metas = metas or [json.dumps({"instruction": f"edit {n}"}) for n in range(len(edits))]
    batch = {"input_images": sources, "output_image": edits, "meta_datas": metas}
    return pickle.dumps(batch | {"server_type": "vlm"})
