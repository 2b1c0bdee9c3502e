"""The speed gate. Run: make bench

Each figure is a ratio of two times from one run, so a slow machine passes. The sides
alternate, so that noise affects both, and each side's minimum counts. A ratio fails
if it is worse than its baseline by more than its tolerance.

A ratio of Python code to C code varies so much between CPUs that no tolerance both
passes everywhere and detects a doubling. So the gate also counts the bytecode
instructions of each target, which do not depend on the machine.
"""

import os
import statistics
import sys
import time
from collections import defaultdict
from functools import lru_cache

import pytest

from . import ratios

ROUND_COUNT = 6
TIME_TOLERANCE = 1.7
INTERPRETER_BOUND_TOLERANCE = 2.5
MEAN_TOLERANCE = 1.4
INSTRUCTION_TOLERANCE = 1.4
MAX_SCALING_RATIO = 25  # Linear time gives 10 to 15, and quadratic time 100.
MAX_TOOL_CHECK_RATIO = 1.25
RATIOS = ratios.build_ratios(int(os.environ.get("SEED", 1)))

_times = defaultdict(list)
_costs_by_group = defaultdict(list)


@lru_cache(maxsize=3)  # The sides of one ratio.
def get_warm_target(create_target):
    target = create_target()
    target()
    return target


def generate_timing_cases():
    for ratio in RATIOS:
        is_subprocess = ratio.group == ratios.START_UP
        mark = pytest.mark.benchmark(
            group=ratio.id,
            timer=time.perf_counter if is_subprocess else time.process_time,
            max_time=0.01,
            min_rounds=2,
            min_time=0.002,
            calibration_precision=1,
        )
        sides = [*ratio.references, ratio.subject] * ROUND_COUNT
        for number, side in enumerate(sides, 1):
            is_last = number == len(sides)
            case_id = f"{ratio.id}-{number}"
            yield pytest.param(ratio, side, is_last, marks=mark, id=case_id)


def convert_to_figure(group, cost):
    """Return `cost`, or its inverse if `group` is reported as a speed-up."""
    return 1 / cost if group in ratios.SPEED_UP_GROUPS else cost


@pytest.mark.parametrize(("ratio", "side", "is_last"), list(generate_timing_cases()))
def test_time_ratio_is_within_tolerance(
    benchmark, check_baseline, record_figure, ratio, side, is_last
):
    benchmark(get_warm_target(side))
    _times[ratio, side].append(benchmark.stats["min"])
    if not is_last:
        return
    subject_time = min(_times[ratio, ratio.subject])
    reference_time = min(min(_times[ratio, other]) for other in ratio.references)
    cost = subject_time / reference_time
    _costs_by_group[ratio.group].append(cost)
    remark = f"{subject_time * 1e6:,.1f} µs against {reference_time * 1e6:,.1f} µs"
    record_figure(ratio.group, ratio.name, convert_to_figure(ratio.group, cost), remark)
    if ratio.group == ratios.SCALING:
        assert cost <= MAX_SCALING_RATIO
    elif ratio.group == ratios.TOOL_CHECK:
        assert cost <= MAX_TOOL_CHECK_RATIO
    elif ratio.is_interpreter_bound:
        check_baseline(ratio.id, cost, tolerance=INTERPRETER_BOUND_TOLERANCE)
    else:
        check_baseline(ratio.id, cost, tolerance=TIME_TOLERANCE)


@pytest.mark.parametrize("group", [ratios.TYPICAL, ratios.ATYPICAL, ratios.CEILING])
def test_mean_ratio_is_within_tolerance(check_baseline, record_figure, group):
    cost = statistics.geometric_mean(_costs_by_group[group])
    record_figure(group, "geometric mean", convert_to_figure(group, cost))
    check_baseline(f"{group}: geometric mean", cost, tolerance=MEAN_TOLERANCE)


def count_instructions(target):
    """Return the number of bytecode instructions that one call of `target` executes."""
    instruction_count = 0

    def count_instruction(code, offset):
        nonlocal instruction_count
        instruction_count += 1

    monitoring = sys.monitoring
    tool_id = monitoring.PROFILER_ID
    event = monitoring.events.INSTRUCTION
    monitoring.use_tool_id(tool_id, "instruction counter")
    monitoring.register_callback(tool_id, event, count_instruction)
    monitoring.set_events(tool_id, event)
    try:
        target()
    finally:
        monitoring.free_tool_id(tool_id)
    return instruction_count


@pytest.mark.parametrize(
    "ratio",
    [
        pytest.param(ratio, id=ratio.id)
        for ratio in RATIOS
        if ratio.group
        not in (ratios.CEILING, ratios.SCALING, ratios.START_UP, ratios.TOOL_CHECK)
    ],
)
def test_instruction_count_is_within_tolerance(check_baseline, ratio):
    instruction_count = count_instructions(get_warm_target(ratio.subject))
    name = f"{ratio.id} (instructions)"
    check_baseline(name, instruction_count, tolerance=INSTRUCTION_TOLERANCE)
