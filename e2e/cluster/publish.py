#!/usr/bin/env python3
"""Relays a free port of the host's loopback to the cluster's API server, and prints that port.

It opens the port, and then runs itself again in the cluster's network, where the socket stays open.
"""

import argparse
import asyncio
import contextlib
import os
import socket

API_SERVER = ("127.0.0.1", 6443)


async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.closing(sink), contextlib.suppress(ConnectionError):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()


async def relay(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
    from_server, to_server = await asyncio.open_connection(*API_SERVER)
    await asyncio.gather(copy(from_client, to_server), copy(from_server, to_client))


async def serve(listener: socket.socket) -> None:
    server = await asyncio.start_server(relay, sock=listener)
    print(listener.getsockname()[1], flush=True)
    await server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("innet", help="the script that enters the cluster's network")
    parser.add_argument("--listener", type=int, help="the socket that the first run opened")
    args = parser.parse_args()
    if args.listener is None:
        listener = socket.create_server(("127.0.0.1", 0))
        listener.set_inheritable(True)
        os.execv(args.innet, [args.innet, __file__, args.innet, f"--listener={listener.fileno()}"])
    asyncio.run(serve(socket.socket(fileno=args.listener)))


if __name__ == "__main__":
    main()
