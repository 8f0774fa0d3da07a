"""A loopback STAC API and range server, which fails, stalls and truncates on request."""

import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import shapely
from shapely.geometry import shape


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), Handler)
        directory.mkdir(exist_ok=True)
        self.directory, self.url = directory, f"http://127.0.0.1:{self.server_port}"
        self.items, self.requests, self.replies = [], [], {}
        self.faults = {}  # by path substring, a queue of "fail", "stall", "truncate" or a status; a request pops one
        self.max_page_size, self.page_size, self.reply_sizes, self.token = 267, 2, [], None
        self.shutdown_event = threading.Event()
        self.search_methods, self.has_next_links, self.has_etags = ["POST"], True, False
        self.concurrency_limit = threading.Semaphore(1000)  # further requests get HTTP 429

    @property
    def bytes_sent(self):
        return sum(self.reply_sizes)

    def reset_counts(self):
        self.requests.clear()
        self.reply_sizes.clear()

    def publish_item(self, item, query=""):
        assets = {
            key: asset | {"href": f"{self.url}/{item['id']}/{key}.tif{query}"} for key, asset in item["assets"].items()
        }
        self.items.append(item | {"assets": assets, "collection": item["collection"] or "sentinel-2-l2a"})

    def handle_error(self, request, client_address):
        """Ignore errors, because clients disconnect after an injected fault."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.shutdown_event.set()
        self.shutdown()
        self.server_close()


def parse_search_query(query):
    fields = {name: values[0] for name, values in parse_qs(query).items()}
    return fields | {"limit": int(fields["limit"]), "bbox": list(map(float, fields["bbox"].split(",")))}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.fault = None
        if not self.server.concurrency_limit.acquire(blocking=False):
            return self.send_reply(429, b"slow down")
        try:
            return self.route_request()
        finally:
            self.server.concurrency_limit.release()

    def route_request(self):
        server, url_parts = self.server, urlsplit(self.path)
        path = unquote(url_parts.path)
        server.requests.append((self.command, self.path, dict(self.headers)))
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        queues = [
            queue
            for substring, queue in server.faults.items()
            if substring in path and queue and self.command != "HEAD"
        ]
        self.fault = queues[0].pop(0) if queues else None
        if self.fault == "stall":
            server.shutdown_event.wait(20)
        elif self.fault == "fail":
            self.send_reply(503, b"busy")
        elif isinstance(self.fault, int):
            self.send_reply(self.fault, b"", {"Retry-After": 1})
        elif path in server.replies:
            self.send_reply(200, json.dumps(server.replies[path]).encode())
        elif path == "/":
            self.send_reply(200, json.dumps(self.build_landing_page()).encode())
        elif path == "/search" and self.command not in server.search_methods:
            self.send_reply(405, b"")
        elif path == "/search":
            self.send_search_page(body or parse_search_query(url_parts.query))
        elif server.token and parse_qs(url_parts.query).get("sig") != [server.token]:
            self.send_reply(403, b"unsigned")
        else:
            self.send_file(server.directory / path.lstrip("/"))

    do_HEAD = do_POST = do_GET

    def build_landing_page(self):
        url = self.server.url
        links = [{"rel": "self", "href": url}, {"rel": "root", "href": url}]
        links += [{"rel": "search", "href": f"{url}/search", "method": method} for method in self.server.search_methods]
        conformance = ["https://api.stacspec.org/v1.0.0/core", "https://api.stacspec.org/v1.0.0/item-search"]
        return {
            "type": "Catalog",
            "stac_version": "1.0.0",
            "id": "loopback",
            "description": "",
            "links": links,
            "conformsTo": conformance,
        }

    def send_search_page(self, query):
        if query["limit"] > self.server.max_page_size:
            return self.send_reply(500, b"too large")
        start, end = query["datetime"].split("/")
        matches = [
            item
            for item in self.server.items
            if item["collection"] in query["collections"]
            and start[:19] <= item["properties"]["datetime"][:19] <= end[:19]
            and shape(item["geometry"]).intersects(shapely.box(*query["bbox"]))
        ]
        start_index = query.get("token", 0)
        stop_index = start_index + self.server.page_size
        next_link = {
            "rel": "next",
            "href": f"{self.server.url}/search",
            "method": "POST",
            "body": {"token": stop_index},
            "merge": True,
        }
        page = {
            "type": "FeatureCollection",
            "features": matches[start_index:stop_index],
            "numberMatched": len(matches),
            "links": [next_link] if stop_index < len(matches) and self.server.has_next_links else [],
        }
        return self.send_reply(200, json.dumps(page).encode())

    def send_file(self, path):
        if not path.is_file():
            return self.send_reply(404, b"absent")
        content = path.read_bytes()
        if not (range_match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.send_reply(200, content)
        first_byte, last_byte = int(range_match[1]), min(int(range_match[2]), len(content) - 1)
        return self.send_reply(
            206,
            content[first_byte : last_byte + 1],
            {"Content-Range": f"bytes {first_byte}-{last_byte}/{len(content)}"}
            | ({"ETag": f'"{zlib.crc32(content)}"'} if self.server.has_etags else {}),
        )

    def send_reply(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "Accept-Ranges": "bytes", **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.reply_sizes.append(len(content))
            self.wfile.write(content[: len(content) // 2] if self.fault == "truncate" else content)

    def log_message(self, *arguments):
        pass
