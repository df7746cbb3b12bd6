"""Fit an image to what every provider takes. A refused image would stay in the history and fail each later request."""

import re
from binascii import a2b_base64, b2a_base64
from functools import lru_cache
from io import BytesIO
from typing import TYPE_CHECKING

from capgraph.core.messages import Content, Image, Text
from capgraph.core.ports import ToolError

if TYPE_CHECKING:
    import PIL.Image

MAX_SIDE = 2_000
"""Anthropic's limit in a request with over 20 images. Providers scale larger ones down to about this anyway."""
MAX_BYTES = 3_750_000
"""As base64 this is the 5 MB of the strictest provider."""

_MAX_PIXELS = 80_000_000
"""A small file can unpack to gigabytes."""
_SENT_AS_IS = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"(?s)RIFF....WEBP",
}
"""The formats that every provider takes, each with its first bytes."""
_READ = (*_SENT_AS_IS, "BMP", "TIFF", "AVIF")
"""The only formats to decode, since the data is untrusted and Pillow opens some others by running programs."""


def as_image(data: bytes) -> Image | None:
    """The data as a tool's result, if it is an image. A large one is scaled now, since MCP clients get results too."""
    kind = next((kind for kind, signature in _SENT_AS_IS.items() if re.match(signature, data)), None)
    if kind is None:
        return None
    image = _image(kind, data)
    fitted = image if len(data) <= MAX_BYTES else fit_image(image)[0]
    if not isinstance(fitted, Image):
        raise ToolError(f"The image is over {MAX_BYTES / 1e6} MB, and could not be scaled. Make a smaller copy.")
    return fitted


@lru_cache(maxsize=16)
def fit_image(image: Image) -> tuple[Content, ...]:
    """The image under its true media type, scaled or converted if need be, or else a note in its place."""
    import PIL.Image

    try:
        data = a2b_base64(image.data)
        picture = PIL.Image.open(BytesIO(data), formats=_READ)
        size, kind = picture.size, picture.format or ""
        if size[0] * size[1] > _MAX_PIXELS:
            return (Text(f"[An image of {size[0]}x{size[1]} pixels was left out: it is too large to open.]"),)
        is_still = not getattr(picture, "is_animated", False)
        picture.load()
        if kind in _SENT_AS_IS and is_still and max(size) <= MAX_SIDE and len(data) <= MAX_BYTES:
            return (_image(kind, data),)
        return _converted(picture)
    except Exception:  # Pillow's decoders raise many types for damaged data
        return (Text("[An image was left out: it is damaged, or not in a format that can be shown.]"),)


def _converted(original: "PIL.Image.Image") -> tuple[Content, ...]:
    """PNG keeps text sharp, and JPEG is for photographs and for what is too large as PNG."""
    import PIL.Image
    import PIL.ImageOps

    upright = PIL.ImageOps.exif_transpose(original)
    if upright.mode.startswith("I;16"):  # converting would clip all but the darkest greys to white
        upright = upright.convert("I").point(lambda grey: grey / 256)
    picture = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    picture.thumbnail((MAX_SIDE, MAX_SIDE))
    kind, data = "png", BytesIO()
    if is_lossless := original.format not in ("JPEG", "MPO"):
        picture.save(data, kind)
    if not is_lossless or data.tell() > MAX_BYTES:
        kind, data, flat = "jpeg", BytesIO(), PIL.Image.new("RGB", picture.size, "white")
        flat.paste(picture, mask=picture if picture.mode == "RGBA" else None)
        flat.save(data, kind, quality=80)
    fitted = _image(kind, data.getvalue())
    if picture.size == upright.size:
        return (fitted,)
    return fitted, Text("[The image was scaled from {}x{} to {}x{} pixels.]".format(*upright.size, *picture.size))


def _image(kind: str, data: bytes) -> Image:
    return Image(f"image/{kind.lower()}", b2a_base64(data, newline=False).decode())
