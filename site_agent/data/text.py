"""Bytes to text."""

from charset_normalizer import from_bytes

from site_agent.data.errors import DataError, quoted


def encoding_of(data: bytes | bytearray, stated: str | None = None) -> str:
    # Left free to choose any code page, the library takes short Spanish files for Urdu.
    candidates = [stated] if stated else ["utf_8", "utf_16", "cp1252"]
    match = from_bytes(data, cp_isolation=candidates, threshold=10, enable_fallback=False).best()
    if match is None:
        raise DataError(
            f"This is not {quoted(stated) if stated else 'UTF-8, UTF-16 or Windows-1252'} text. "
            'Save it as UTF-8, or name its encoding in a site file, as in encoding = "cp1251".'
        )
    return match.encoding


def decode(data: bytes) -> str:
    return data.decode(encoding_of(data)).removeprefix("\ufeff")
