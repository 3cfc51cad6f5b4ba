"""Servers on loopback that tests put in the place of real ones."""

import threading
from contextlib import contextmanager

from werkzeug import Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server


class _Silent(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextmanager
def serving(application):
    """Run a WSGI application on a thread, and give its HOST:PORT."""
    server = make_server("127.0.0.1", 0, application, threaded=True, request_handler=_Silent)
    thread = threading.Thread(target=server.serve_forever, args=[0.05], daemon=True)
    thread.start()
    try:
        yield f"127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()


def limited_to(prefix, s3):
    """Let through to S3 only what a policy for `bucket/PREFIX/*` allows: objects below it, and listings of those."""

    def application(environ, start_response):
        request = Request(environ, shallow=True)
        key = request.path.removeprefix("/bucket").removeprefix("/")
        is_listing = not key and request.method == "GET"
        deletes_many = not key and "delete" in request.args
        if deletes_many or (request.args.get("prefix", "") if is_listing else key).startswith(f"{prefix}/"):
            return s3(environ, start_response)
        denied = Response("<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>", 403)
        return denied(environ, start_response)

    return application


@contextmanager
def recording_proxy():
    """Give the variables that send all traffic to a proxy, and the list of what that proxy is asked for."""
    heard = []

    def application(environ, start_response):
        heard.append(f"{environ['REQUEST_METHOD']} {environ['RAW_URI']}")
        return Response(status=403)(environ, start_response)

    with serving(application) as address:
        yield dict.fromkeys(["http_proxy", "https_proxy"], f"http://{address}"), heard
