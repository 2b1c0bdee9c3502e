"""Renders test conversations with the real chat templates that trl ships."""

from functools import cache

from devrole_middleware.fitting.templates.jinja import TemplateRenderer
from devrole_middleware.fitting.templates.sources import Sources

from .conversations import build_request, find_markers, rewrite_json
from .histories import TOOLS
from .processes import PARTS, TEMPLATES, run_llama_server

TEMPLATE_PATHS = [
    path
    for path in sorted(TEMPLATES.glob("*.jinja"))
    if not path.stem.endswith("_training")
]
ROLE_SEQUENCES = [
    "DU",
    "SDU",
    "SSU",
    "SNU",
    "LU",
    "SLUU",
    "UDU",
    "US",
    "SD",
    "SSD",
    "SUADU",
    "SUALU",
    "SUAUD",
    "SUAD",
    "SUAS",
    "SUASU",
    "SUAUS",
    "SUADSU",
    "UADAU",
    "DDUUADU",
    "SUCTD",
    "SUCTS",
    "SUCDT",
    "SUCTADU",
    "SUCTSCT",
    "SUPTDT",
    "USCTSCTS",
    "S",
    "D",
    "SAU",
    "AU",
    "SDAU",
    "SUAAU",
    "SUACT",
    "SUACTAU",
    "SUCTU",
    "SUCTUCT",
    "SCTAU",
    "SUEU",
    "SUO",
    "SUAOU",
    "SUU",
    "USU",
    "SUCTSU",
    "SUWU",
]


@cache
def load_renderer(path):
    return TemplateRenderer(Sources(path.read_text()))


def render_sequence(path, role_sequence, policy):
    """Return the prompt or the rejection that `role_sequence` gets under `policy`."""
    messages = rewrite_json(build_request(role_sequence), "chat", policy)["messages"]
    tools = TOOLS if "T" in role_sequence else []
    return load_renderer(path).render_conversation(messages, tools)


def is_every_marker_rendered(path, role_sequence, policy):
    prompt = render_sequence(path, role_sequence, policy)
    expected = sorted(find_markers(build_request(role_sequence)))
    return isinstance(prompt, str) and sorted(find_markers(prompt)) == expected


@cache
def list_supported_sequences(path):
    """List the role sequences, less those with calls if the template renders none."""
    if is_every_marker_rendered(path, "UCTAU", "off"):
        return ROLE_SEQUENCES
    return [each for each in ROLE_SEQUENCES if set(each).isdisjoint("CPO")]


def run_zero_model(template_name, **options):
    """Run llama-server on a model that evaluates a prompt at almost no cost."""
    flags = ("-m", PARTS / "empty.gguf", "-t", "1", "-c", "4096")
    return run_llama_server(TEMPLATES / f"{template_name}.jinja", *flags, **options)
