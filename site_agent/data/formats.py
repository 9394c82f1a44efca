"""Reads an export by what it is, whatever its name says. Each reader is imported on use."""

import gzip
import zipfile
import zlib
from pathlib import Path
from typing import IO, cast

from site_agent.data import typed
from site_agent.data.archives import check_bytes, chunks
from site_agent.data.errors import DataError
from site_agent.data.layout import HEADER_ROWS
from site_agent.data.site_file import SiteFile
from site_agent.data.table import Table, Wanted, check_size

_STATISTICS_SIGNATURES = {b"$FL2": "sav", b"$FL3": "sav", b"<stata_dta>": "dta"}
_STATISTICS_SUFFIXES = {".dta": "dta", ".por": "por", ".sas7bdat": "sas7bdat", ".xpt": "xport"}


def read_export(path: Path, site: SiteFile, wanted: Wanted) -> Table:
    if path.is_dir():
        raise DataError("This is a folder. Name the export or the site file in it.")
    size = path.stat().st_size
    check_bytes(size, size)
    with path.open("rb") as stream:
        start = stream.read(16)
    if not start:
        raise DataError("The file is empty. Export it again.")
    if start.startswith(b"PAR1"):
        return typed.read_parquet(path, wanted)
    signed = [kind for mark, kind in _STATISTICS_SIGNATURES.items() if start.startswith(mark)]
    if kind := signed[0] if signed else _STATISTICS_SUFFIXES.get(path.suffix.lower()):
        return typed.read_statistics_file(path, kind, site, wanted)
    try:
        data = _text_bytes(path, start, size)
        if data is None:
            from site_agent.data.workbook import read_workbook

            return read_workbook(path, site, wanted)
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, NotImplementedError):
        raise DataError("The file is damaged or cut off. Export or copy it again.") from None
    from site_agent.data.delimited import read_delimited

    return read_delimited(data, site, wanted)


def _text_bytes(path: Path, start: bytes, size: int) -> bytes | bytearray | None:
    """The file's text, unpacked; or None for a workbook."""
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        return None
    if start.startswith(b"\x1f\x8b"):
        with gzip.open(path) as stream:
            return _unpack(cast(IO[bytes], stream), size)
    if not start.startswith(b"PK\x03\x04"):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            return None
        files = [
            member
            for member in archive.infolist()
            if not member.is_dir() and not member.filename.startswith("__MACOSX/")
        ]
        if len(files) != 1 or files[0].flag_bits & 1:
            raise DataError("Unpack this zip file first: it has a password, or several files.")
        with archive.open(files[0]) as member:
            return _unpack(member, size)


def _unpack(stream: IO[bytes], packed: int) -> bytearray:
    data, lines = bytearray(), 0
    for chunk in chunks(stream, packed):
        lines += chunk.count(b"\n")
        check_size(lines - HEADER_ROWS)
        data += chunk
    return data
