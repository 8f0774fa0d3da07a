"""Downloading pretrained weights."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROGRAM = """
import time
time.sleep = lambda seconds: None
from gee_lulc import LulcError
from gee_lulc.models.chip.keras.weights import read_weights
try:
    read_weights("example/network")
except LulcError as error:
    print(error)
"""


class TruncatingHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"Content-Length": "100000", "ETag": '"abc"', "X-Repo-Commit": "0" * 40}.items():
            self.send_header(name, value)
        self.end_headers()

    do_GET = do_HEAD


def test_truncated_download_raises_model_error(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), TruncatingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | environment, text=True)
        server.shutdown()
    assert "could not be downloaded from Hugging Face" in output
