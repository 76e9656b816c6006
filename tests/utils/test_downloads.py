"""Pinned files and archives, downloaded from a loopback server."""

import bz2
import hashlib
import os
import re
from http.server import BaseHTTPRequestHandler
from random import Random

import pytest

from acd.utils.downloads import ArchiveMember, Asset, fetch_archive
from acd.utils.errors import InputError

from helpers import create_zip


def test_asset_is_verified_and_downloaded_once(site):
    content = b"dog, puppy\n"
    site.files["/list.txt"] = content
    with pytest.raises(InputError, match="cannot download .*list.txt"):
        Asset(f"{site.url}/list.txt", "0" * 64).fetch()
    asset = Asset(f"{site.url}/list.txt", hashlib.sha256(content).hexdigest())
    for _ in range(2):
        assert asset.fetch().read_bytes() == content
    assert len(site.starts) == 2


def test_modified_asset_is_used_with_warning(site, recwarn):
    asset = Asset(f"{site.url}/words.txt", hashlib.sha256(b"dog\ncat\n").hexdigest())
    asset.path.parent.mkdir(parents=True)
    asset.path.write_bytes(b"\xef\xbb\xbfdog\r\ncat\r\n")
    assert asset.fetch() == asset.path
    assert not recwarn

    asset.path.write_bytes(b"dog\n")
    with pytest.warns(UserWarning, match="words.txt is not the official file"):
        assert asset.fetch().read_bytes() == b"dog\n"


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_fetch_archive_resumes_interrupted_download(site, tmp_path, supports_ranges):
    image_bytes = os.urandom(400_000)
    site.files["/a.zip"] = create_zip({"val/a.jpg": image_bytes})
    site.cut = 200_000
    site.ranges = supports_ranges
    with pytest.raises(InputError, match="run again to resume"):
        fetch_archive(f"{site.url}/a.zip", tmp_path / "a")

    site.cut = None
    for _ in range(2):
        directory = fetch_archive(f"{site.url}/a.zip", tmp_path / "a")
        assert (directory / "val/a.jpg").read_bytes() == image_bytes
    assert len(site.starts) == 2
    assert (site.starts[1] > 100_000) == supports_ranges
    assert not (tmp_path / "a.zip").exists()


def test_fetch_archive_downloads_corrupted_archive_again(site, tmp_path):
    archive_bytes = create_zip({"a.jpg": "pixels"})
    site.files["/a.zip"] = archive_bytes.replace(b"pixels", b"pixelz")
    with pytest.raises(InputError, match="a.zip is corrupted"):
        fetch_archive(f"{site.url}/a.zip", tmp_path / "a")
    assert not list(tmp_path.rglob("a.jpg"))

    site.files["/a.zip"] = archive_bytes
    directory = fetch_archive(f"{site.url}/a.zip", tmp_path / "a")
    assert (directory / "a.jpg").read_text() == "pixels"


def test_archive_member_downloads_only_its_blocks(start_server):
    content = Random(0).randbytes(250_000)
    archive = bz2.compress(content, compresslevel=1)  # three blocks
    bits = f"{int.from_bytes(archive):0{8 * len(archive)}b}"
    _, second_block, third_block = (match.start() for match in re.finditer(f"{0x314159265359:048b}", bits))
    first_block_size = len(bz2.BZ2Decompressor().decompress(archive[: second_block // 8 + 8]))
    expected = content[first_block_size + 10 : first_block_size + 1000]
    sent_sizes = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            first_byte, last_byte = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_response(206 if self.path == "/data.bz2" else 404)
            self.end_headers()
            sent_sizes.append(self.wfile.write(archive[first_byte : last_byte + 1]))

    url = start_server(Handler)
    bit_range = range(second_block, third_block + 56)
    checksum = hashlib.sha256(expected).hexdigest()
    member = ArchiveMember(f"{url}/data.bz2", "words", checksum, bit_range, range(10, 1000))
    with pytest.raises(InputError, match=r"\(status 404 for a range request\); save it as .*words"):
        member._replace(url=f"{url}/missing").read_bytes()
    with pytest.raises(InputError, match="does not have the checksum"):
        member._replace(byte_range=range(1000)).read_bytes()
    assert not member.path.exists()

    assert member.read_bytes() == member.read_bytes() == expected
    assert len(sent_sizes) == 3
    assert max(sent_sizes) < len(archive) / 2
    member.path.write_bytes(b"edited")
    with pytest.raises(InputError, match="delete .*words to download it again"):
        member.read_bytes()
