"""`lora-rm serve`."""

import importlib.util
import json
from typing import Annotated, Literal

import typer

from lora_rm.cli.common import say, split_models, stderr
from lora_rm.cli.options import Models, Normalize, WorstCase
from lora_rm.errors import ConfigError


def command(
    arguments: Models,
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option("--port", min=0, max=65535, metavar="PORT", help="0 takes a free port.")
    ] = 8000,
    normalize: Normalize = False,
    worst_case: WorstCase = False,
    overlong: Annotated[
        Literal["lowest", "cut"],
        typer.Option(help="The reward that RL toolkits get for a response past the length limit."),
    ] = "lowest",
    max_body: Annotated[
        str, typer.Option(metavar="SIZE", help="The largest request body; beyond it, 413.")
    ] = "4MB",
    max_responses: Annotated[
        int, typer.Option(min=1, metavar="N", help="Responses in a request; then 422.")
    ] = 1024,
    max_queue: Annotated[int, typer.Option(min=1, metavar="N", help="Unanswered requests; then 429.")] = 8192,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Listen beyond loopback without LORA_RM_API_KEY.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the address as one line of JSON.")] = False,
) -> None:
    """Serve rewards over HTTP, to lora_rm's client, OpenRLHF, verl and LLaMA-Factory."""
    models, settings = split_models(arguments, "serve runs/demo")
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise ConfigError("The server needs FastAPI and uvicorn. Run: pip install fastapi uvicorn")

    from lora_rm.artifacts.locate import locate
    from lora_rm.config.loading import load_config
    from lora_rm.serving import server
    from lora_rm.serving.gate import Limits

    limits = Limits(_size(max_body), max_responses, max_queue)
    key = server.read_key()
    with server.bind(host, port, allow_remote=allow_unauthenticated or key is not None) as listener:
        # Mistakes are refused before torch loads, which takes seconds.
        revision = load_config(None, settings).model.revision
        for name in models:
            locate(name, revision)

        from lora_rm.scoring.scorer import load
        from lora_rm.serving.app import create_app
        from lora_rm.serving.served import Served

        def announce() -> None:
            say(f"Serving on {server.url_of(listener)}", stderr)
            if as_json:
                typer.echo(json.dumps({"url": server.url_of(listener)}))

        served = Served(
            lambda changes: load(models, settings={**settings, **changes}),
            models,
            normalize,
            worst_case,
            overlong,
        )
        app = create_app(served, limits, key)
        server.run(app, listener, app.state.service.batcher.reload, announce)


def _size(text: str) -> int:
    from lora_rm.config.section import parse_bytes

    try:
        size = parse_bytes(text)
    except ValueError:
        size = None
    if not isinstance(size, int) or size < 1:
        raise ConfigError(f"--max-body {text!r} is not a size. Try 4MB or 500KB.")
    return size
