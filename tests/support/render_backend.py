"""An `OpaqueBackend` that also has llama.cpp's `/apply-template`."""

import json

from devrole_middleware.apis import DIALECTS

from .conversations import find_markers
from .opaque_backend import OpaqueBackend, Response, build_error


class RenderBackend(OpaqueBackend):
    """Records in `probes` the URL and headers of each request but chat completions."""

    def __init__(self, template_name):
        super().__init__(template_name)
        self.probes = []
        self.rendered_models = set()

    def handle_request(self, url, data, headers=()):
        path = url.partition("?")[0]
        if not path.endswith("/chat/completions"):
            self.probes.append((url, {name.lower(): value for name, value in headers}))
        if path != "/apply-template":
            return super().handle_request(url, data, headers)
        request = json.loads(data)
        self.rendered_models.add(request.get("model"))
        prompt = self.render(*DIALECTS["chat"].to_chat(request))
        if not isinstance(prompt, str):
            return build_error(400, prompt.message)
        return Response(200, json.dumps({"prompt": prompt}).encode())

    def get_probe_header_values(self, name):
        return {headers.get(name) for _, headers in self.probes}

    def render_markers(self, request):
        """Return the markers in the prompt for the chat `request`, in order."""
        prompt = self.render(*DIALECTS["chat"].to_chat(request))
        assert isinstance(prompt, str), prompt
        return find_markers(prompt)
