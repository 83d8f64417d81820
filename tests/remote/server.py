"""A small store on loopback, with quirks and failures to order. It serves its objects over plain HTTP and as S3."""

import contextlib
import hashlib
import http.server
import threading
import urllib.parse

HANG_UP = (0, "")


def _same(given, tag):
    return None if given == tag else (412, "PreconditionFailed")


IF_MATCH = {
    "takes both": lambda given, tag: _same(given.strip('"'), tag),
    "compares the quotes too": _same,
    "requires quotes": lambda given, tag: _same(given, f'"{tag}"') if '"' in given else (400, "InvalidArgument"),
    "refuses quotes": lambda given, tag: (400, "InvalidRequest") if '"' in given else _same(given, tag),
    "ignores it": lambda given, tag: None,
    "always fails": lambda given, tag: (412, "PreconditionFailed"),
    "does not implement it": lambda given, tag: (501, "NotImplemented"),
}
"""For each kind of store, its refusal of a put with this `If-Match` on an object with this bare ETag, if any."""


class Server(http.server.ThreadingHTTPServer):
    """`fail(method, name)` may return the status and S3 code of a refusal, or `HANG_UP`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.requests, self.lock = {}, [], threading.Lock()
        self.if_match, self.fail = IF_MATCH["takes both"], lambda method, name: None

    def address(self, protocol):
        """The dataset's URL, and its `storage_options`, without the client's own retries."""
        endpoint = f"http://127.0.0.1:{self.server_port}"
        if protocol == "http":
            return f"{endpoint}/bucket/train", None
        config = {"retries": {"total_max_attempts": 1}, "region_name": "us-east-1"}
        return "s3://bucket/train", {"endpoint_url": endpoint, "key": "made", "secret": "up!", "config_kwargs": config}

    def names(self):
        return sorted(path.rpartition("/")[2] for path in self.objects)


@contextlib.contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urllib.parse.urlsplit(self.path)
        name = url.path.rpartition("/")[2]
        self.server.requests.append((self.command, name))
        refusal = self.server.fail(self.command, name)
        self.close_connection = True
        if refusal == HANG_UP:
            return
        with self.server.lock:
            status, data, headers = _error(*refusal) if refusal else self._answer(url, body)
        self.send_response(status)
        for header, value in {"Content-Length": len(data), "Connection": "close", **headers}.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_DELETE = _serve

    def _answer(self, url, body):
        objects = self.server.objects
        if "list-type" in url.query:
            return self._list(urllib.parse.parse_qs(url.query).get("prefix", [""])[0])
        if self.command == "PUT":
            return self._put(url.path, body)
        if self.command == "DELETE":
            objects.pop(url.path, None)
            return 204, b"", {}
        if url.path not in objects:
            return _error(404, "NoSuchKey")
        data = objects[url.path]
        if "Range" not in self.headers:
            return 200, data, {"ETag": f'"{_tag(data)}"'}
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        return (206, data[first : last + 1], {}) if first < len(data) else _error(416, "InvalidRange")

    def _put(self, path, body):
        old = self.server.objects.get(path)
        if "If-None-Match" in self.headers and old is not None:
            return _error(412, "PreconditionFailed")
        if "If-Match" in self.headers:
            refusal = (404, "NoSuchKey") if old is None else self.server.if_match(self.headers["If-Match"], _tag(old))
            if refusal:
                return _error(*refusal)
        self.server.objects[path] = body
        return 200, b"", {"ETag": f'"{_tag(body)}"'}

    def _list(self, prefix):
        sizes = {path.removeprefix("/bucket/"): len(data) for path, data in self.server.objects.items()}
        keys = [key for key in sizes if key.startswith(prefix)]
        contents = "".join(f"<Contents><Key>{key}</Key><Size>{sizes[key]}</Size></Contents>" for key in keys)
        return 200, f"<ListBucketResult>{contents}</ListBucketResult>".encode(), {}


def _tag(data):
    return hashlib.md5(data).hexdigest()


def _error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(), {}
