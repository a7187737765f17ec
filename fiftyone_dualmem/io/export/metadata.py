"""Lossless removal of EXIF, XMP, IPTC and comments from image files. They may hold a GPS position."""

import re
import struct

from PIL import Image

from fiftyone_dualmem.io.images import to_file_argument

_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # excludes stuffed zeros and restart markers
_JPEG_COLOR_SEGMENTS = (b"JFIF\0", b"ICC_PROFILE\0", b"Adobe")
_TIFF_SIGNATURES = (b"II", b"MM")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_PNG_CHUNK_OVERHEAD = 12  # bytes of the length, the type and the CRC


def remove_metadata(content: bytes) -> bytes | None:
    """Return an image file without its metadata, or None if only re-encoding can remove it."""
    if content.startswith(_JPEG_SIGNATURE):
        return _remove_jpeg_metadata(content)
    if content.startswith(_PNG_SIGNATURE):
        return _remove_png_metadata(content)
    if content.startswith(_TIFF_SIGNATURES):
        return None
    with Image.open(to_file_argument(content)) as image:
        has_metadata = image.info.get("exif") or image.info.get("xmp")
        is_portable = image.format in ("BMP", "GIF", "WEBP")  # phones also write HEIC content to .jpg files
    return content if is_portable and not has_metadata else None


def _remove_jpeg_metadata(content: bytes) -> bytes:
    """Also drop the data after the end marker, where phones append further images and video with their own tags."""
    parts = []
    offset = 0
    while match := _JPEG_MARKER.search(content, offset):
        parts.append(content[offset : match.start()])
        if match[0] == _JPEG_END_MARKER:
            return b"".join([*parts, _JPEG_END_MARKER])
        offset = match.end() + int.from_bytes(content[match.end() : match.end() + 2], "big")
        is_application_or_comment = match[0] >= b"\xff\xe0"
        if not is_application_or_comment or content.startswith(_JPEG_COLOR_SEGMENTS, match.end() + 2):
            parts.append(content[match.start() : offset])
    return b"".join([*parts, content[offset:]])


def _remove_png_metadata(content: bytes) -> bytes:
    parts = [_PNG_SIGNATURE]
    offset = len(_PNG_SIGNATURE)
    chunk_type = b""
    while chunk_type != b"IEND" and offset + _PNG_CHUNK_OVERHEAD <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        end = offset + _PNG_CHUNK_OVERHEAD + length
        if chunk_type not in _PNG_METADATA_CHUNKS:
            parts.append(content[offset:end])
        offset = end
    return b"".join(parts)
