"""Peak resident memory of one request through the ASGI middleware, with its body."""

import sys

import pytest

from .bodies import BodyGenerator, encode_sample
from .targets import create_process_target

TOLERANCE = 1.25
MEASURE_PEAK = """
from pathlib import Path
from benchmarks import bodies, targets

def read_memory_bytes(field):
    status = Path("/proc/self/status").read_text()
    return int(status.split(field)[1].split()[0]) * 1024

targets.create_asgi_target(bodies.build_small_sample())()
initial_bytes = read_memory_bytes("VmRSS:")
body = Path({body_path!r}).read_bytes()
targets.create_asgi_target(bodies.Sample("chat", body))()
print((read_memory_bytes("VmHWM:") - initial_bytes) / len(body))
"""
generator = BodyGenerator(1)


def build_max_item_request(*roles, **fields):
    """Return as many two-word messages as the item limit allows."""
    messages = [{"role": role, "content": "Go on.", **fields} for role in roles]
    messages *= 99_990 // len(messages)
    messages += [generator.build_message(role, 50) for role in ("developer", "user")]
    return {"messages": messages}


def build_long_text_request():
    user_message = {"role": "user", "content": "x" * (64 << 20)}
    return {"messages": [user_message, generator.build_message("system", 50)]}


REQUEST_BUILDERS = {
    "a 64 MB image": lambda: generator.build_image_request(64 << 20),
    "a 64 MB agent": lambda: generator.build_agent_request(
        step_count=16500, result_size=3500
    ),
    "a 64 MB text with a note": build_long_text_request,
    "100,000 tiny turns": lambda: build_max_item_request("user", "assistant"),
    "100,000 tiny turns, unknown fields": lambda: build_max_item_request(
        "user", "assistant", a=1, b=2
    ),
    "100,000 tiny instructions and turns": lambda: build_max_item_request(
        "user", "system", "assistant"
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", REQUEST_BUILDERS)
def test_peak_memory_is_within_tolerance(check_baseline, record_figure, tmp_path, name):
    body_path = tmp_path / "body"
    size = body_path.write_bytes(encode_sample(REQUEST_BUILDERS[name]()).body)
    code = MEASURE_PEAK.format(body_path=str(body_path))
    peak_ratio = float(create_process_target(code)())
    group = "Peak memory relative to the body"
    record_figure(group, name, peak_ratio, f"{size:,} bytes")
    check_baseline(f"{group}: {name}", peak_ratio, tolerance=TOLERANCE)
