"""The image formats that every provider takes, known by their first bytes."""

import re

from capgraph.core.messages import Image
from capgraph.core.ports import ToolError
from capgraph.wire.images import MAX_BYTES, fit_image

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
    image = Image(media_type, b64encode(data).decode())
    if len(data) <= MAX_BYTES:
        return image
    fitted, *_ = fit_image(image)  # here, and not only for the request, since results also go to other clients
    if not isinstance(fitted, Image):
        raise ToolError(f"The image is over {MAX_BYTES / 1e6} MB, and could not be scaled. Make a smaller copy.")
    return fitted
