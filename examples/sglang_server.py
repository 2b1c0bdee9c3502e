"""SGLang. Run: python examples/sglang_server.py --model-path MODEL"""

import sys

from sglang.srt.entrypoints.http_server import app, launch_server
from sglang.srt.server_args import prepare_server_args

from devrole_middleware import DevRoleMiddleware

app.add_middleware(DevRoleMiddleware)

if __name__ == "__main__":
    server_args = prepare_server_args(sys.argv[1:])
    server_args.resolve_once()
    launch_server(server_args)
