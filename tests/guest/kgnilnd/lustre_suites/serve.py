# SPDX-License-Identifier: GPL-2.0
"""Usage: serve.py ADDRESS. Runs the commands of the pdsh beside it, in a guest.

A command ends with a NUL. Each line of the answer starts with 1 for output, 2 for error
output, or = for the exit status.
"""

import os
import subprocess
import sys
from socketserver import StreamRequestHandler, ThreadingTCPServer


class Shell(StreamRequestHandler):
    def handle(self) -> None:
        command = b"".join(iter(lambda: self.rfile.read(1) or b"\0", b"\0"))
        done = subprocess.run([b"bash", b"-c", command], input=b"", capture_output=True)
        lines = [b"1" + line for line in done.stdout.splitlines()]
        lines += [b"2" + line for line in done.stderr.splitlines()]
        self.wfile.write(b"\n".join([*lines, b"=%d\n" % done.returncode]))


ThreadingTCPServer.allow_reuse_address = True
with ThreadingTCPServer((sys.argv[1], 514), Shell) as server:
    # The parent's exit says that the server listens.
    if not os.fork():
        server.serve_forever()
