"""A stand-in for Google Cloud Storage. It prints its address, and serves until its standard input is closed.

It needs a process of its own, because pyarrow makes some of its requests while it holds the GIL.
"""

import itertools
import json
import re
import sys
import threading
from dataclasses import dataclass
from datetime import UTC, datetime

from werkzeug import Request, Response

from tests.servers import serving


@dataclass(frozen=True)
class Blob:
    content: bytes
    generation: int
    written: str
    metadata: dict


def _json(content, status=200):
    return Response(json.dumps(content), status, content_type="application/json")


def _error(status, message):
    return _json({"error": {"code": status, "message": message}}, status)


class CloudStorage:
    """The part of Google Cloud Storage's JSON API that pyarrow uses, for one bucket without versioning.

    There are no folders, only names with slashes. A generation that was replaced is gone. As under the role
    `storage.objectAdmin`, the bucket itself cannot be looked at.
    """

    PAGE = 50

    def __init__(self):
        self.blobs = {}
        self._uploads = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def __call__(self, environ, start_response):
        request = Request(environ)
        body = request.get_data()
        with self._lock:
            response = self._answer(request, body)
        return response(environ, start_response)

    def _answer(self, request, body):
        if request.path == "/upload/storage/v1/b/bucket/o":
            return self._upload(request, body)
        if request.path == "/storage/v1/b/bucket/o":
            return self._list(request.args)
        match = re.fullmatch(r"/storage/v1/b/bucket/o/(.+?)(?:/rewriteTo/b/bucket/o/(.+))?", request.path)
        if not match:
            return _error(403, "Permission denied on the bucket.")
        name, copy = match.groups()
        blob = self.blobs.get(name)
        if not blob or request.args.get("generation", blob.generation, int) != blob.generation:
            return _error(404, f"No such object: bucket/{name}")
        if copy:
            size = str(len(blob.content))
            resource = self._store(copy, blob.content, blob.metadata)
            return _json({"done": True, "objectSize": size, "totalBytesRewritten": size, "resource": resource})
        if request.method == "DELETE":
            del self.blobs[name]
            return Response(status=204)
        if request.args.get("alt") != "media":
            return _json(self._describe(name))
        if request.range and request.range.range_for_length(len(blob.content)) is None:
            return _error(416, "The requested range cannot be satisfied.")
        response = Response(blob.content, headers={"x-goog-generation": str(blob.generation)})
        return response.make_conditional(request, accept_ranges=True, complete_length=len(blob.content))

    def _upload(self, request, body):
        if request.args.get("uploadType") == "multipart":
            _, resource, content, _ = body.split(b"--" + request.mimetype_params["boundary"].encode())
            resource = json.loads(resource.partition(b"\r\n\r\n")[2])
            content = content.partition(b"\r\n\r\n")[2].removesuffix(b"\r\n")
            return _json(self._store(request.args.get("name") or resource["name"], content, resource.get("metadata")))
        if "upload_id" not in request.args:
            upload = str(next(self._numbers))
            self._uploads[upload] = (request.args.get("name") or json.loads(body)["name"], bytearray())
            return Response(headers={"Location": f"{request.base_url}?uploadType=resumable&upload_id={upload}"})
        name, content = self._uploads[request.args["upload_id"]]
        content += body
        if request.headers["Content-Range"].endswith("/*"):
            return Response(status=308, headers={"Range": f"bytes=0-{len(content) - 1}"} if content else {})
        del self._uploads[request.args["upload_id"]]
        return _json(self._store(name, bytes(content), {}))

    def _list(self, query):
        """With a delimiter, the names that go on beyond it are only summed up under `prefixes`."""
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        names, prefixes = [], set()
        for name in sorted(name for name in self.blobs if name.startswith(prefix)):
            folder, found, rest = name.removeprefix(prefix).partition(delimiter or "\0")
            if found:
                prefixes.add(prefix + folder + found)
            if not found or (not rest and query.get("includeTrailingDelimiter") == "true"):
                names.append(name)
        left = [name for name in names if name > query.get("pageToken", "")]
        page = {"items": [self._describe(name) for name in left[: self.PAGE]], "prefixes": sorted(prefixes)}
        if len(left) > self.PAGE:
            page["nextPageToken"] = left[self.PAGE - 1]
        return _json(page)

    def _store(self, name, content, metadata):
        self.blobs[name] = Blob(content, next(self._numbers), datetime.now(UTC).isoformat(), metadata or {})
        return self._describe(name)

    def _describe(self, name):
        blob = self.blobs[name]
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(blob.content)),
            "generation": str(blob.generation),
            "etag": f"etag-{blob.generation}",
            "timeCreated": blob.written,
            "updated": blob.written,
            "metadata": blob.metadata,
        }


if __name__ == "__main__":
    with serving(CloudStorage()) as address:
        print(address, flush=True)
        sys.stdin.read()
