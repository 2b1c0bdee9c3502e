"""SGLang's own HTTP application, converters and request models, with a stub engine.

Usage: python -m tests.hosts.sglang_server MODEL_DIRECTORY TEMPLATE PORT [--middleware]

It runs in vLLM's environment, which has torch and transformers. The engine generates
nothing: its output is the prompt that it was given.
"""

import logging
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import uvicorn
from transformers import AutoConfig, AutoTokenizer

# SGLang imports these, but does not call them to convert and render a request.
STUBBED_PACKAGES = (
    "torchvision",
    "soundfile",
    "gguf",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",
)


class StubImporter:
    def find_spec(self, name, path=None, target=None):
        if name.startswith(STUBBED_PACKAGES):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        pass


class StubTokenizerManager:
    """Stands for the process that SGLang's HTTP handlers pass each prompt to."""

    served_model_name = "m"
    mm_processor = None
    preferred_sampling_params = None
    num_reserved_tokens = 0
    max_req_len = 8192

    def __init__(self, server_args):
        self.server_args = server_args
        self.model_path = server_args.model_path
        self.tokenizer = AutoTokenizer.from_pretrained(self.model_path)
        self.request_logger = SimpleNamespace(log_requests=False)
        self.model_config = SimpleNamespace(
            hf_config=AutoConfig.from_pretrained(self.model_path),
            hf_eos_token_id={self.tokenizer.eos_token_id},
            context_len=self.max_req_len,
            vocab_size=len(self.tokenizer),
            is_multimodal=False,
            get_default_sampling_params=dict,
        )

    def config_value(self, name):
        return getattr(self.server_args, name)

    async def generate_request(self, request, raw_request=None):
        yield {
            "text": request.text or self.tokenizer.decode(request.input_ids),
            "meta_info": {
                "id": "1",
                "finish_reason": {"type": "length"},
                "prompt_tokens": 1,
                "completion_tokens": 1,
                "weight_version": "1",
            },
        }


def create_app(model_directory, template_path):
    sys.meta_path.insert(0, StubImporter())
    from sglang.srt.entrypoints import http_server as sglang
    from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
    from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
    from sglang.srt.runtime_context import publish

    server_args = sglang.ServerArgs(model_path=model_directory, device="cpu")
    publish(server_args, role="tokenizer")
    engine = StubTokenizerManager(server_args)
    templates = sglang.TemplateManager()
    templates.initialize_templates(engine, model_directory, template_path)
    sglang.set_global_state(sglang._GlobalState(engine, templates, {}))

    state = sglang.app.state
    state.openai_serving_chat = OpenAIServingChat(engine, templates)
    state.openai_serving_responses = OpenAIServingResponses(engine, templates)
    state.openai_serving_tokenize = sglang.OpenAIServingTokenize(engine, templates)
    state.openai_serving_detokenize = sglang.OpenAIServingDetokenize(engine)
    state.anthropic_serving = sglang.AnthropicServing(state.openai_serving_chat)
    return sglang.app


if __name__ == "__main__":
    app = create_app(*sys.argv[1:3])
    if "--middleware" in sys.argv:
        from devrole_middleware import DevRoleMiddleware

        logging.basicConfig(level=logging.INFO, force=True)
        app.add_middleware(DevRoleMiddleware)
    uvicorn.run(app, port=int(sys.argv[3]), lifespan="off", log_level="warning")
