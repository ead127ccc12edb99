"""An archive is the folder that it holds, and a hostile or broken one leaves nothing behind."""

import gzip
import io
import os
import shutil
import stat
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from orthokit import InputError
from orthokit._core import limits
from orthokit.data import open_source

FILES = {
    f"pets/{name}/{number}.png": bytes([number]) * 600 for name in ("cat", "café") for number in range(3)
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    return tmp_path / "home/orthokit/archives"


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files, *specials, compression=""):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}") as archive:
        for info in specials:
            archive.addfile(info)
        for name, content in files.items():
            archive.addfile(member(name, size=len(content)), io.BytesIO(content))
    return buffer.getvalue()


def member(name, **fields):
    info = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def contents(path):
    source = open_source(path)
    part = source.parts["train"]
    return {
        f"pets/{source.classes[k]}/{f.name}": f.read_bytes()
        for f, k in zip(part.images, part.labels, strict=True)
    }


def refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_source(tmp_path / name)
    assert {file.name for file in tmp_path.rglob("*") if not file.is_dir()} <= {name, ".lock"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pets.ZIP", zipped(FILES | {"__MACOSX/pets/cat/._0.png": b"litter", "pets/": b""})),
        ("pets.zip", zipped({name.replace("/", "\\"): content for name, content in FILES.items()})),
        ("pets.zip", zipped({"train.zip": zipped(FILES), "test1.zip": zipped({"test1/1.png": b""})})),
        (
            "pets.zip",
            zipped({name.replace("é", "##"): data for name, data in FILES.items()}).replace(
                b"##", "é".encode()
            ),
        ),
        (
            "pets.tar",
            tarred({f"./{name}": data for name, data in FILES.items()}, member(".", type=tarfile.DIRTYPE)),
        ),
        ("pets.tar.gz", tarred(FILES, compression="gz")),
        ("pets.tar.gz", tarred(FILES)),  # A browser may have unzipped it.
        ("pets.tbz2", tarred(FILES, compression="bz2")),
        ("pets.tar.xz", tarred(FILES, compression="xz")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_is_its_folder(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert contents(tmp_path / name) == FILES
    assert open_source(tmp_path / name).name == "pets"


def test_an_archive_is_unpacked_once_until_it_changes(tmp_path, cache):
    (path := tmp_path / "pets.zip").write_bytes(zipped(FILES))
    with mock.patch("shutil.copyfileobj", wraps=shutil.copyfileobj) as copy, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(contents, [path] * 3)) == [FILES] * 3
    assert copy.call_count == len(FILES)
    [old] = [folder for folder in cache.iterdir() if folder.is_dir()]
    os.utime(old, (0, 0))
    path.write_bytes(zipped(more := FILES | {"pets/cat/9.png": b"new"}))
    assert contents(path) == more
    assert not old.exists()


def test_options_reach_into_an_archive(tmp_path):
    (path := tmp_path / "both.zip").write_bytes(
        zipped({f"{top}{name[4:]}": b"" for name in FILES for top in "ab"})
    )
    with pytest.raises(InputError, match=r"both\.zip --images \./b/"):
        open_source(path)
    assert {file.parts[-3] for file in open_source(path, images="./b/").parts["train"].images} == {"b"}


def test_interrupted_unpacking_is_not_trusted(tmp_path, cache):
    (path := tmp_path / "pets.zip").write_bytes(zipped(FILES))
    with (
        mock.patch("shutil.copyfileobj", side_effect=[None, None, KeyboardInterrupt]),
        mock.patch("shutil.rmtree"),  # A kill leaves no time to tidy up.
        pytest.raises(KeyboardInterrupt),
    ):
        open_source(path)
    assert len(list(cache.rglob("*.png"))) == 3
    assert contents(path) == FILES
    assert len(list(cache.rglob("*.png"))) == len(FILES)


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize(
    "name", ["../x.png", "a/../../../x.png", "..\\x.png", "C:/x.png", "a/C:x.png", "{}/x.png"]
)
def test_no_path_leads_outside(tmp_path, pack, name):
    refused(tmp_path, "a.tar", pack(FILES | {name.format(tmp_path): b"x"}), "leads outside")


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE])
def test_links_and_devices_are_refused(tmp_path, kind):
    content = tarred({"out/x.png": b"x"}, member("out", type=kind, linkname=str(tmp_path)))
    refused(tmp_path, "a.tar", content, "'out' is a link or a device")


def test_odd_zip_members_are_refused(tmp_path):
    link, packed = zipfile.ZipInfo("out"), zipfile.ZipInfo("x.png")
    link.external_attr, packed.compress_type = (stat.S_IFLNK | 0o777) << 16, zipfile.ZIP_BZIP2
    refused(tmp_path, "a.zip", zipped({link: str(tmp_path)}), "link")
    refused(tmp_path, "a.zip", zipped({packed: b"x"}), "another method")
    refused(tmp_path, "a.zip", zipped({"a": b"x", "a/b/c.png": b"x"}), "two files")
    refused(tmp_path, "a.zip", zipped({"a/" * 70 + "x.png": b"x"}), "deep")
    locked = bytearray(zipped({"x.png": b"x"}))
    locked[locked.index(b"PK\1\2") + 8] |= 1
    refused(tmp_path, "a.zip", locked, "password")


@pytest.mark.parametrize("pack", [zipped, lambda files: tarred(files, compression="bz2")])
def test_bombs_are_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED_BYTES", 2**20)
    refused(tmp_path, "a.tar", pack({"x.png": bytes(2**22)}), "would grow past 1 MiB")
    refused(tmp_path, "a.tar", pack({f"{n}/" + "a/" * 60 + "x": b"" for n in range(9)}), "would grow past")
    monkeypatch.setattr(limits, "MOST_ARCHIVE_FILES", 5)
    refused(tmp_path, "a.tar", pack(FILES), "limit of 5 files")


def test_archives_within_one_share_its_limit(tmp_path, monkeypatch, cache):
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED_BYTES", 2**20)
    inner = zipped({"x.png": bytes(2**19)})
    (tmp_path / "a.zip").write_bytes(zipped({f"{number}.zip": inner for number in range(8)}))
    with pytest.raises(InputError, match="would grow past"):
        open_source(tmp_path / "a.zip")
    assert not list(cache.rglob("*.png"))


def test_a_huge_header_is_not_read(tmp_path):
    refused(tmp_path, "a.tgz", tarred({"x" * 2**22: b""}, compression="gz"), "header")


def test_the_disk_is_not_filled(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=limits.SPARE_DISK_BYTES + 20_000))
    refused(tmp_path, "a.zip", zipped(FILES), "No room.*TORCH_HOME")


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cut.zip", zipped(FILES)[:-30]),
        ("changed.zip", flipped(zipped(FILES), 48)),
        ("page.zip", b"<html>Sign in</html>"),
        ("empty.tar", b""),
        ("cut.tar.gz", tarred(FILES, compression="gz")[:-20]),
        ("changed.tar.gz", flipped(gzip.compress(tarred(FILES), 0), 600)),
        ("cut between files.tar", tarred(FILES)[: 2 * 1536]),
        ("changed header.tar", flipped(tarred(FILES), 1536)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_archive_is_called_damaged(tmp_path, name, content):
    refused(tmp_path, name, content, "damaged or incomplete")
