#!/usr/bin/env python3
"""Packs folders as the layers of an OCI image archive. The same files give the same digest."""

import argparse
import hashlib
import io
import json
import os
import platform
import struct
import sys
import tarfile
import tempfile
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

MEDIA_TYPE = "application/vnd.oci.image."
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
CHUNK_BYTES = 4 << 20
# NVIDIA's kernels are compressed already: gzip's usual level would double the time for little.
FAST_ABOVE_BYTES = 256 << 20
# Deflate, with no name and no time.
GZIP_HEADER = bytes([0x1F, 0x8B, 8, 0, 0, 0, 0, 0, 0, 0xFF])


class Layer(NamedTuple):
    diff_id: str
    blob: Path
    kind: str


def encode(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def tar_chunks(root: Path) -> Iterator[bytes]:
    """A folder as a tar stream, without the host's owners and times."""
    for path in sorted(root.rglob("*")):
        entry = tarfile.TarInfo(str(path.relative_to(root)))
        entry.mode = path.lstat().st_mode & 0o7777
        if path.is_symlink():
            entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
        elif path.is_dir():
            entry.type = tarfile.DIRTYPE
        else:
            entry.size = path.stat().st_size
        yield entry.tobuf()
        if entry.size:
            with path.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    yield chunk
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def write_gzip(chunks: Iterator[bytes], level: int, output: BinaryIO) -> None:
    """Compresses on every core. Each chunk ends on a byte boundary, so they join as one stream."""

    def deflate(chunk: bytes, flush: int) -> bytes:
        compressor = zlib.compressobj(level, wbits=-zlib.MAX_WBITS)
        return compressor.compress(chunk) + compressor.flush(flush)

    threads = len(os.sched_getaffinity(0))
    pending: deque[Future[bytes]] = deque()
    checksum = size = 0
    output.write(GZIP_HEADER)
    with ThreadPoolExecutor(threads) as pool:
        for chunk in chunks:
            pending.append(pool.submit(deflate, chunk, zlib.Z_SYNC_FLUSH))
            checksum, size = zlib.crc32(chunk, checksum), size + len(chunk)
            if len(pending) > 2 * threads:
                output.write(pending.popleft().result())
    output.writelines(future.result() for future in pending)
    output.write(deflate(b"", zlib.Z_FINISH) + struct.pack("<II", checksum, size % 2**32))


def compressed_layer(root: Path, cache: Path) -> Layer:
    """The cache is keyed by a layer's contents, so it cannot be stale."""
    digest, size = hashlib.sha256(), 0
    for chunk in tar_chunks(root):
        digest.update(chunk)
        size += len(chunk)
    compressed = cache / f"{digest.hexdigest()}.tar.gz"
    if not compressed.exists():
        partial = compressed.with_suffix(".part")
        with partial.open("wb") as output:
            write_gzip(tar_chunks(root), 1 if size > FAST_ABOVE_BYTES else 6, output)
        partial.rename(compressed)
    return Layer("sha256:" + digest.hexdigest(), compressed, "layer.v1.tar+gzip")


def plain_layer(root: Path, scratch: Path) -> Layer:
    """Not compressed: for an archive that is imported once, on this host."""
    digest, partial = hashlib.sha256(), scratch / "layer.part"
    with partial.open("wb") as output:
        for chunk in tar_chunks(root):
            digest.update(chunk)
            output.write(chunk)
    blob = partial.rename(scratch / f"{digest.hexdigest()}.tar")
    return Layer("sha256:" + digest.hexdigest(), blob, "layer.v1.tar")


def write_archive(layers: list[Layer], name: str, settings: object, tar: tarfile.TarFile) -> None:
    def add_file(path: str, data: io.BufferedIOBase) -> int:
        entry = tarfile.TarInfo(path)
        entry.size = data.seek(0, os.SEEK_END)
        data.seek(0)
        tar.addfile(entry, data)
        return entry.size

    def add_blob(kind: str, data: io.BytesIO | io.BufferedReader) -> dict[str, object]:
        with data:
            digest = hashlib.file_digest(data, "sha256").hexdigest()
            size = add_file("blobs/sha256/" + digest, data)
        return {"mediaType": MEDIA_TYPE + kind, "digest": "sha256:" + digest, "size": size}

    config = {
        "architecture": ARCHITECTURES[platform.machine()],
        "os": "linux",
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": MEDIA_TYPE + "manifest.v1+json",
        "config": add_blob("config.v1+json", io.BytesIO(encode(config))),
        "layers": [add_blob(layer.kind, layer.blob.open("rb")) for layer in layers],
    }
    descriptor = add_blob("manifest.v1+json", io.BytesIO(encode(manifest)))
    descriptor["annotations"] = {
        "io.containerd.image.name": name,
        "org.opencontainers.image.ref.name": name,
    }
    add_file("index.json", io.BytesIO(encode({"schemaVersion": 2, "manifests": [descriptor]})))
    add_file("oci-layout", io.BytesIO(encode({"imageLayoutVersion": "1.0.0"})))


def build(args: argparse.Namespace, cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    pack = plain_layer if args.uncompressed else compressed_layer
    form = "uncompressed" if args.uncompressed else "compressed"
    layers = [pack(root, cache) for root in args.roots]
    for unused in set(cache.glob("*.tar.*")) - {layer.blob for layer in layers}:
        unused.unlink()

    megabytes = sum(layer.blob.stat().st_size for layer in layers) / 1e6
    if args.max_megabytes is not None and megabytes > args.max_megabytes:
        sys.exit(f"{args.name} is {megabytes:.1f} MB {form}, above {args.max_megabytes:g} MB")
    settings = {"Entrypoint": [args.entrypoint], "Env": args.env, "User": args.user}
    partial = args.archive.with_suffix(".part")
    with tarfile.TarFile(partial, "w", copybufsize=CHUNK_BYTES) as tar:
        write_archive(layers, args.name, settings, tar)
    partial.rename(args.archive)
    print(f"{args.archive}: {args.name}, {megabytes:.1f} MB {form}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", type=Path, nargs="+", help="each layer's files, lowest first")
    parser.add_argument("archive", type=Path, help="the file to write")
    parser.add_argument("--name", required=True)
    parser.add_argument("--entrypoint", required=True)
    parser.add_argument("--user", required=True, help="UID:GID")
    parser.add_argument("--env", action="append", default=[], help="NAME=VALUE")
    parser.add_argument("--max-megabytes", type=float, help="fail if the layers are larger")
    parser.add_argument("--uncompressed", action="store_true", help="quick to pack and to import")
    parser.add_argument("--cache", type=Path, help="a folder for this image's compressed layers")
    args = parser.parse_args()
    if platform.machine() not in ARCHITECTURES:
        sys.exit(f"cannot build for {platform.machine()}, only for {', '.join(ARCHITECTURES)}")
    for root in args.roots:
        if not root.is_dir():
            sys.exit(f"{root} is not a folder")

    # A failed build must not leave the previous image to be taken for the new one.
    args.archive.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=args.archive.parent) as scratch:
        build(args, args.cache or Path(scratch))


if __name__ == "__main__":
    main()
