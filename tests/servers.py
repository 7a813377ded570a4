"""HTTP servers on the loopback address."""

import contextlib
import http.server
import threading

COMMIT = "1" * 40


@contextlib.contextmanager
def serving(handler):
    """Yields the server's URL."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Answers with the headers of a Hugging Face hub whose files are at `COMMIT`."""

    def answer(self, status, body, headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": hash(body)}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
