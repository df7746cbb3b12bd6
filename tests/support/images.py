"""Real images, since capgraph and the strict mock both open them."""

import base64
import io

import PIL.Image

from capgraph.core.messages import Image


def picture(size=(16, 16), format="PNG", mode="RGB", color=0, **options):
    data = io.BytesIO()
    PIL.Image.new(mode, size, color).save(data, format, **options)
    return data.getvalue()


def image(data=None, media_type="image/png"):
    return Image(media_type, base64.b64encode(data or picture()).decode())
