"""A loopback server with the latency and bandwidth of distant object storage.

Run: python benchmarks/range_server.py DIRECTORY LATENCY_SECONDS LINK_MB_PER_SECOND. It prints its URL.
A request for /counts returns and resets the number of requests and bytes.
"""

import asyncio
import json
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

CONNECTION_BYTES_PER_SECOND = 8e6
CHUNK_SIZE = 262_144


class RangeServer:
    def __init__(self, directory: Path, latency_seconds: float, link_rate: float) -> None:
        self.files = {f"/{path.relative_to(directory).as_posix()}": path for path in directory.rglob("*.*")}
        self.latency_seconds, self.link_rate = latency_seconds, link_rate
        self.link_free_time, self.counts = 0.0, Counter()

    async def serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(2 * self.latency_seconds)  # the TCP and TLS handshakes
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                request = (await reader.readuntil(b"\r\n\r\n")).decode()
                await asyncio.sleep(self.latency_seconds)
                status, body, content_range = self.build_response(request)
                headers = f"HTTP/1.1 {status} -\r\nAccept-Ranges: bytes\r\nContent-Length: {len(body)}\r\n"
                writer.write(f"{headers}{content_range}\r\n".encode())
                await self.send_body(b"" if request.startswith("HEAD") else body, writer)
        writer.close()

    def build_response(self, request: str) -> tuple[int, bytes, str]:
        if (target := request.split()[1]) == "/counts":
            body, self.counts = json.dumps(self.counts).encode(), Counter()
            return 200, body, ""
        self.counts["requests"] += 1
        if target not in self.files:
            return 404, b"", ""
        if not (match := re.search(r"range: bytes=(\d+)-(\d+)", request, re.IGNORECASE)):
            return 200, self.files[target].read_bytes(), ""
        with self.files[target].open("rb") as file:
            start = file.seek(int(match[1]))
            body = file.read(int(match[2]) + 1 - start)
            return 206, body, f"Content-Range: bytes {start}-{start + len(body) - 1}/{file.seek(0, 2)}\r\n"

    async def send_body(self, body: bytes, writer: asyncio.StreamWriter) -> None:
        for offset in range(0, len(body), CHUNK_SIZE):
            chunk, now = memoryview(body)[offset : offset + CHUNK_SIZE], time.monotonic()
            self.link_free_time = max(self.link_free_time, now) + len(chunk) / self.link_rate
            await asyncio.sleep(max(self.link_free_time - now, len(chunk) / CONNECTION_BYTES_PER_SECOND))
            self.counts["bytes"] += len(chunk)
            writer.write(chunk)
            await writer.drain()


async def main() -> None:
    handler = RangeServer(Path(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]) * 1e6).serve_connection
    server = await asyncio.start_server(handler, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
