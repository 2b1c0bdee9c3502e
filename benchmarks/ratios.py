"""The time ratios that the gate measures."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from devrole_middleware import DevRoleMiddleware, Policy
from tests.support.conversations import APIS
from tests.support.faulty_histories import EVERY_REPAIR
from tests.support.processes import TEMPLATES

from . import bodies, histories, targets
from .targets import create_asgi_target

TYPICAL = "Speed-up over the round trip, typical bodies"
ATYPICAL = "Speed-up over the round trip, atypical bodies"
OTHER = "Speed-up over the round trip, other cases"
CEILING = "Share of the msgspec ceiling: scan and encode, with no rules"
SCALING = "Time for ten times the items"
START_UP = "Time of a new process, relative to one that imports only the dependencies"
TOOL_CHECK = "Time with tool-schemas, relative to without: 60 kB of supported tools"
SPEED_UP_GROUPS = (TYPICAL, ATYPICAL, OTHER, CEILING)

# The policies that llama.cpp gets for Qwen3.8 on each client's API.
_QWEN_REPAIRS = {
    *("billing-line", "content-types", "item-types", "result-order"),
    *("tool-arguments", "unsupported-images", "user-first"),
}
QWEN_POLICIES = {
    "Codex": Policy(
        stored=False,
        repairs={*_QWEN_REPAIRS, "legacy-calls", "reasoning-fields", "tool-call-ids"},
    ),
    "Claude Code": Policy(repairs={*_QWEN_REPAIRS, "assistant-runs", "mixed-results"}),
}


class Ratio(NamedTuple):
    """The time of `subject` relative to the fastest of `references`.

    Each of them is a factory, whose result is the callable to time.

    Attributes:
        is_interpreter_bound: The subject's time is spent in the interpreter and the
            reference's in C, so the ratio varies by up to 2x between CPUs.
    """

    group: str
    name: str
    subject: Callable
    references: tuple[Callable, ...]
    is_interpreter_bound: bool = False

    @property
    def id(self):
        return f"{self.group}: {self.name}"


def build_speed_up(group, name, sample, policy="hoist", **fields):
    references = tuple(
        partial(targets.create_round_trip_target, sample, codec)
        for codec in targets.CODECS
    )
    subject = partial(create_asgi_target, sample, policy)
    return Ratio(group, name, subject, references, **fields)


def generate_speed_ups(seed):
    typical_samples = bodies.build_typical_samples(seed)
    for name, sample in typical_samples.items():
        ratio = build_speed_up(TYPICAL, name, sample)
        yield ratio
        ceiling = partial(targets.create_ceiling_target, sample)
        yield ratio._replace(group=CEILING, references=(ceiling,))
    for name, sample in bodies.build_atypical_samples(seed).items():
        yield build_speed_up(ATYPICAL, name, sample)

    build_other = partial(build_speed_up, OTHER, is_interpreter_bound=True)
    for name, sample in bodies.build_client_samples(seed).items():
        yield build_other(name, sample)
        yield build_other(f"{name}, fitted to Qwen3.8", sample, QWEN_POLICIES[name])
        sample = bodies.interrupt_one_call(sample)
        yield build_other(f"{name}, fitted, one interrupt", sample, QWEN_POLICIES[name])
    turns = typical_samples["2,000 turns"]
    yield build_other("2,000 turns, alternate", turns, Policy(alternate=True))
    yield build_other("2,000 turns, every repair", turns, EVERY_REPAIR)
    for api in APIS:
        request = bodies.BodyGenerator(seed).build_agent_request(api)
        sample = bodies.encode_sample(request, api)
        yield build_other(f"agent on {api}, every repair", sample, EVERY_REPAIR)
    yield build_other("three messages", bodies.build_small_sample())
    for api in APIS:
        build_items = histories.build_faulty_history
        sample = histories.build_history_sample(api, build_items, 200)
        yield build_other(f"200 faulty items on {api}", sample, EVERY_REPAIR)


INTERFACES = {
    "ASGI": create_asgi_target,
    "ASGI inside vLLM, fitted": targets.create_vllm_target,
    "ASGI with upstream=, fitted": targets.create_gateway_target,
    "ASGI with on_rewrite": partial(create_asgi_target, on_rewrite=id),
    "ASGI with dry_run": partial(create_asgi_target, dry_run=True),
    "WSGI": targets.create_wsgi_target,
    "transport, fit=False": partial(targets.create_transport_target, fit=False),
    "transport, fitted": partial(
        targets.create_transport_target, server_kind="llama.cpp"
    ),
    "transport, no render endpoint": targets.create_transport_target,
    "transport, unrelated rejection": targets.create_rejected_transport_target,
    "rewrite() on str": targets.create_str_target,
    "rewrite() on a dict": targets.create_dict_target,
    "batch line": targets.create_batch_line_target,
    "bare line": targets.create_bare_line_target,
    "preference row": targets.create_preference_row_target,
}


def generate_interface_ratios(seed):
    build_request = bodies.BodyGenerator(seed).build_agent_request
    samples = {
        "three messages": bodies.build_small_sample(),
        "400 KB": bodies.encode_sample(build_request(step_count=100)),
        "4 MB": bodies.encode_sample(build_request(step_count=1000)),
    }
    for size, sample in samples.items():
        group = f"Time relative to rewrite() on bytes, {size}"
        references = (partial(targets.create_bytes_target, sample),)
        for name, create_target in INTERFACES.items():
            subject = partial(create_target, sample)
            parses_every_item = name.endswith(("fitted", "rejection", "preference row"))
            yield Ratio(group, name, subject, references, parses_every_item)


def generate_route_ratios(seed):
    request = bodies.BodyGenerator(seed).build_agent_request("responses")
    sample = bodies.encode_sample(request, "responses")
    references = (partial(create_asgi_target, sample),)
    # A text frame is a str. One non-ASCII character makes Python transcode it twice.
    ascii_body = sample.body.decode().encode("ascii", "replace")
    accented_body = ascii_body.replace(b'"model":"m"', '"model":"é"'.encode())
    for name, body in (("ASCII", ascii_body), ("not ASCII", accented_body)):
        subject = partial(targets.create_websocket_target, sample._replace(body=body))
        group = "Time of a WebSocket frame, relative to a POST"
        yield Ratio(group, name, subject, references)

    subject, reference = (
        partial(targets.create_http_target, app, sample, "/v1/embeddings")
        for app in (
            DevRoleMiddleware(targets.receive_one_message),
            targets.receive_one_message,
        )
    )
    group = "Time relative to the app alone"
    yield Ratio(group, "a route that is not rewritten", subject, (reference,))


def generate_tool_check_ratios(seed):
    policy = Policy(repairs={"tool-schemas"})
    build_request = bodies.BodyGenerator(seed).build_agent_request
    request = build_request(step_count=25, tool_count=64)
    sample = bodies.encode_sample(request)
    subject = partial(create_asgi_target, sample, policy)
    yield Ratio(TOOL_CHECK, "agent", subject, (partial(create_asgi_target, sample),))


def generate_scaling_ratios(seed):
    def build_ratio(name, policy, large_sample, small_sample):
        subject = partial(create_asgi_target, large_sample, policy)
        reference = partial(create_asgi_target, small_sample, policy)
        return Ratio(SCALING, name, subject, (reference,))

    for name, (api, policy, build_items) in histories.SCALING_CASES.items():
        build_sample = partial(histories.build_history_sample, api, build_items)
        yield build_ratio(name, policy, build_sample(5000), build_sample(500))
    large_samples = bodies.build_client_samples(seed, step_count=1000)
    for name, sample in bodies.build_client_samples(seed, step_count=100).items():
        label = f"{name}, every repair"
        yield build_ratio(label, EVERY_REPAIR, large_samples[name], sample)


def generate_start_up_ratios():
    paths = [path for path in TEMPLATES.glob("*.jinja") if "_training" not in path.name]
    largest_path = str(max(paths, key=lambda path: path.stat().st_size))
    fit_code = (
        f"import devrole_middleware as d; d.Policy.from_template({largest_path!r})"
    )
    for name, code, reference_code in (
        ("import", "import devrole_middleware", "import msgspec"),
        ("from_template", fit_code, "import msgspec, jinja2"),
    ):
        subject = partial(targets.create_process_target, code)
        reference = partial(targets.create_process_target, reference_code)
        yield Ratio(START_UP, name, subject, (reference,))


def build_ratios(seed):
    return [
        *generate_speed_ups(seed),
        *generate_interface_ratios(seed),
        *generate_route_ratios(seed),
        *generate_tool_check_ratios(seed),
        *generate_scaling_ratios(seed),
        *generate_start_up_ratios(),
    ]
