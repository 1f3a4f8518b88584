#!/usr/bin/env python3
"""Serves one folder as a repository of a Hugging Face hub, with the same files at any commit."""

import argparse
import hashlib
import re
import ssl
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CHUNK_BYTES = 1 << 20


class Hub(ThreadingHTTPServer):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__((args.host, args.port), Handler)
        self.route = re.compile(f"/{re.escape(args.repository)}/resolve/(main|[0-9a-f]{{40}})/(.+)")
        self.files: dict[str, Path] = {path.name: path for path in args.folder.iterdir()}
        self.main: str = args.main
        self.token = args.token
        self.pause = args.pause
        if args.tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(args.tls / "tls.crt", args.tls / "tls.key")
            self.socket = context.wrap_socket(self.socket, server_side=True)


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_HEAD(self) -> None:
        self.send_head()

    def do_GET(self) -> None:
        if path := self.send_head():
            with path.open("rb") as source:
                while chunk := source.read(CHUNK_BYTES):
                    self.wfile.write(chunk)
                    time.sleep(self.server.pause)

    def send_head(self) -> Path | None:
        """Sends the status and the headers. Returns the file, unless the request was refused."""
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            self.send_error(HTTPStatus.UNAUTHORIZED)
            return None
        route = self.server.route.fullmatch(self.path)
        path = self.server.files.get(route[2]) if route else None
        if route is None or path is None:
            self.send_error(HTTPStatus.NOT_FOUND)
            return None
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", str(path.stat().st_size))
        self.send_header("ETag", f'"{hashlib.sha256(path.name.encode()).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.server.main if route[1] == "main" else route[1])
        self.end_headers()
        return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", help="org/name")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--main", default="1" * 40, help="the commit that the branch is at")
    parser.add_argument("--token", help="makes the repository a gated one")
    parser.add_argument("--pause", type=float, default=0, help="seconds after each MiB")
    parser.add_argument("--tls", type=Path, help="a folder with tls.crt and tls.key")
    Hub(parser.parse_args()).serve_forever()


if __name__ == "__main__":
    main()
