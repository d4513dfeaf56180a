"""Finding the pods of a headless Service."""

import asyncio
import socket


async def urls_of(address: str) -> set[str]:
    """One for each IP address of host:port. It raises a socket.gaierror while there is none."""
    host, _, port = address.rpartition(":")
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return {f"http://{f'[{ip}]' if ':' in ip else ip}:{port}" for ip in (str(entry[4][0]) for entry in found)}
