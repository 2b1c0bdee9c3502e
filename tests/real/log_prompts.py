"""Runs a module, and prints each prompt that Jinja renders as a line of JSON.

usage: python log_prompts.py MODULE [ARGUMENT...]

It runs in the server's own environment, whose Python may be older than ours.
"""

import json
import runpy
import sys

import jinja2

render_template = jinja2.Template.render


def render_and_log(template, *arguments, **variables):
    prompt = render_template(template, *arguments, **variables)
    print("\nPROMPT", json.dumps(prompt), flush=True)
    return prompt


if __name__ == "__main__":
    jinja2.Template.render = render_and_log
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
