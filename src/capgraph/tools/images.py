"""The image formats that every provider takes, known by their first bytes."""

import re

from capgraph.core.messages import Image
from capgraph.core.ports import ToolError

MAX_IMAGE = 3_750_000
"""As base64 this is the 5 MB of the strictest provider. One image over that fails every later request."""

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def as_image(data: bytes) -> Image | None:
    from base64 import b64encode

    media_type = next((name for name, signature in _SIGNATURES.items() if re.match(signature, data)), None)
    if media_type is None:
        return None
    if len(data) > MAX_IMAGE:
        raise ToolError(f"The image is over the limit of {MAX_IMAGE / 1e6} MB. Make a smaller copy.")
    return Image(media_type, b64encode(data).decode())
