"""Runs LiteLLM SDK calls with the callback, in LiteLLM's own environment.

Each line of stdin is a JSON command, and each line of stdout is its result.
"""

import asyncio
import inspect
import json
import os
import sys
from contextlib import redirect_stdout
from operator import attrgetter
from unittest.mock import patch

import litellm
from litellm.types.utils import CallTypes, CredentialItem

from devrole_middleware.adapters.litellm import DevRoleCallback, callback


async def run_deployment_hook(**kwargs):
    """Return the messages of an `acompletion` call, as the hook leaves them."""
    result = await callback.async_pre_call_deployment_hook(
        kwargs, CallTypes.acompletion
    )
    return (result or kwargs)["messages"]


def run_call(runner, function, args, kwargs):
    """Call `litellm.FUNCTION`, consume its stream, and return the status."""
    try:
        response = attrgetter(function)(litellm)(*args, **kwargs)
        if inspect.isawaitable(response):
            runner.run(response)
        elif kwargs.get("stream"):
            list(response)
    except litellm.BadRequestError as error:
        return error.status_code
    return 200


def run_command(runner, function, args, kwargs, env, api_base, credential, options):
    litellm.api_base = api_base
    litellm.credential_list = [
        CredentialItem(
            credential_name="saved", credential_values=credential, credential_info={}
        )
    ]
    litellm.callbacks = [DevRoleCallback(**options) if options else callback]
    # LiteLLM copies each callback into these, where it would outlive its command.
    litellm.input_callback = []
    litellm.failure_callback = []
    with patch.dict(os.environ, env):
        if function == "hook":
            return runner.run(run_deployment_hook(**kwargs))
        return {"status": run_call(runner, function, args, kwargs), "args": args}


def main():
    with asyncio.Runner() as runner:
        for line in sys.stdin:
            with redirect_stdout(sys.stderr):
                result = run_command(runner, **json.loads(line))
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
