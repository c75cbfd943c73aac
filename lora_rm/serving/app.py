"""The server's routes."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from scipy.special import expit

from lora_rm import __version__
from lora_rm.errors import InputError, LoraRMError
from lora_rm.scoring.results import logged_values, to_columns
from lora_rm.serving.batcher import Batcher, Result
from lora_rm.serving.gate import Gate, Limits, Traffic
from lora_rm.serving.protocols import Inputs, LlamaFactoryRequest, OpenRLHFRequest, ScoreRequest, VllmRequest
from lora_rm.serving.served import Served

logger = logging.getLogger(__name__)
router = APIRouter()

_REPEATED_BODIES = 128
# A template takes about as long over one message as over this many characters.
_MESSAGE_CHARACTERS = 1000


@dataclass(frozen=True, slots=True)
class _Service:
    served: Served
    batcher: Batcher
    limits: Limits
    traffic: Traffic


def create_app(served: Served, limits: Limits, key: str | None = None) -> FastAPI:
    service = _Service(served, Batcher(served), limits, Traffic())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.batcher.start()
        yield
        await asyncio.to_thread(service.batcher.stop)

    app = FastAPI(title="lora_rm", version=__version__, lifespan=lifespan, redoc_url=None)
    app.state.service = service
    app.include_router(router)
    app.add_middleware(Gate, limits=limits, traffic=service.traffic, key=key)
    app.exception_handler(RequestValidationError)(_refuse_body)
    app.exception_handler(InputError)(_refuse_input)
    return app


@router.post("/v1/score")
async def score(body: ScoreRequest, request: Request) -> JSONResponse:
    """Rewards for a prompt's responses, and any probabilities, ratings and attributes."""
    # The prompt is tokenized and computed once, but the chat template writes it again for each response.
    limits: Limits = request.app.state.service.limits
    messages = 0 if isinstance(body.prompt, str) else len(body.prompt)
    size = len(repr([body.prompt, body.tools, body.chat_template_kwargs])) + messages * _MESSAGE_CHARACTERS
    size *= len(body.responses)
    if size > (limit := _REPEATED_BODIES * limits.body_bytes):
        raise HTTPException(
            413, f"The prompt times its responses is {size} characters, above {limit}. Send fewer responses."
        )
    columns, _ = await _score(request, body.inputs(), body.normalize, for_policy=body.for_policy)
    return JSONResponse(columns)


@router.post("/get_reward")
async def get_reward(body: OpenRLHFRequest, request: Request) -> JSONResponse:
    """OpenRLHF's remote reward model."""
    columns, result = await _score_policy(request, body.inputs(), body.normalize, body.overlong)
    return JSONResponse({**columns, "scores": columns["rewards"], "extra_logs": logged_values(result.scores)})


@router.post("/v1/score/evaluation")
async def score_evaluation(body: LlamaFactoryRequest, request: Request) -> JSONResponse:
    """LLaMA-Factory's reward API."""
    columns, _ = await _score_policy(request, body.inputs())
    header = {"id": f"scoreval-{uuid.uuid4().hex}", "object": "score.evaluation", "model": columns["model"]}
    return JSONResponse({**header, "scores": columns["rewards"], "truncated": columns["truncated"]})


@router.post("/classify")
async def classify(body: VllmRequest, request: Request) -> JSONResponse:
    """vLLM's classification API, which verl calls. `use_activation` false gives the raw reward."""
    return await _answer_vllm(body, request, "classify", "probs", {"label": "LABEL_0", "num_classes": 1})


@router.post("/pooling")
async def pooling(body: VllmRequest, request: Request) -> JSONResponse:
    """vLLM's pooling API. `use_activation` false gives the raw reward."""
    return await _answer_vllm(body, request, "pool", "data", {"object": "pooling"})


@router.get("/health")
async def health(request: Request) -> dict[str, Any]:
    service: _Service = request.app.state.service
    served, model = service.served, service.served.about
    return {
        "status": "ok",
        "model": model.name,
        "reload_failed": served.reload_failed,
        "members": model.members,
        "normalize": served.normalize,
        "worst_case": served.worst_case,
        "overlong": served.overlong,
        "lowest_reward": model.lowest[served.normalize],
        "lowest_normalized_reward": model.lowest.get(True),
        "max_length": model.max_length,
        "max_responses": service.limits.responses,
        "max_body_bytes": service.limits.body_bytes,
        "max_queue": service.limits.queue,
    }


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> str:
    """Counters in Prometheus' text format."""
    service: _Service = request.app.state.service
    lines = ["# TYPE lora_rm_queue_length gauge", f"lora_rm_queue_length {service.traffic.requests}"]
    lines.append("# TYPE lora_rm_requests_total counter")
    for status, count in sorted(service.traffic.statuses.items()):
        lines.append(f'lora_rm_requests_total{{status="{status}"}} {count}')
    for name, count in service.batcher.counts.items():
        lines += [f"# TYPE lora_rm_{name}_total counter", f"lora_rm_{name}_total {count}"]
    return "\n".join(lines) + "\n"


async def _answer_vllm(
    body: VllmRequest, request: Request, kind: str, field: str, constants: dict[str, Any]
) -> JSONResponse:
    columns, result = await _score_policy(request, body.inputs())
    # As in vLLM, the activation is on unless turned off, and for one label it is the sigmoid.
    values = columns["rewards"] if body.use_activation is False else expit(columns["rewards"]).tolist()
    data = [
        {"index": index, **constants, field: [value], "truncated": columns["truncated"][index]}
        for index, value in enumerate(values)
    ]
    header = {"id": f"{kind}-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens, "completion_tokens": 0}
    return JSONResponse({**header, "model": columns["model"], "data": data, "usage": usage})


async def _score_policy(
    request: Request, inputs: Inputs, normalize: bool = False, overlong: str | None = None
) -> tuple[dict[str, Any], Result]:
    """For the routes that RL toolkits call, which read the reward and none of the flags."""
    served: Served = request.app.state.service.served
    columns, result = await _score(request, inputs, normalize, for_policy=True)
    lowest, overlong = result.model.lowest[normalize or served.normalize], overlong or served.overlong
    rewards = [each.for_policy(served.worst_case, lowest, overlong) for each in result.scores]
    return columns | {"rewards": rewards}, result


async def _score(
    request: Request, inputs: Inputs, normalize: bool, *, for_policy: bool
) -> tuple[dict[str, Any], Result]:
    service: _Service = request.app.state.service
    if not 1 <= len(inputs) <= service.limits.responses:
        raise InputError(
            f"A request takes 1 to {service.limits.responses} responses (--max-responses), got {len(inputs)}."
        )
    job = asyncio.wrap_future(
        service.batcher.submit(inputs, normalize or service.served.normalize, for_policy)
    )
    # The body has been read, so the next event is the client leaving. Its job then leaves the queue.
    departure = asyncio.ensure_future(request.receive())
    departure.add_done_callback(lambda _: job.cancel())
    try:
        await asyncio.wait([job])
    finally:
        departure.cancel()
    result = _outcome(job)
    return {"model": result.model.name, **to_columns(result.scores, service.served.worst_case)}, result


def _outcome(job: asyncio.Future[Result]) -> Result:
    if job.cancelled():
        raise HTTPException(499, "The client left.")
    error = job.exception()
    if error is None or isinstance(error, InputError):
        return job.result()
    # Only the type is logged: a message could quote the user's text.
    logger.error("A request failed with %s. The reply to it has the details.", type(error).__name__)
    raise HTTPException(500, _text(error if isinstance(error, LoraRMError) else repr(error)))


async def _refuse_body(_: Request, error: RequestValidationError) -> JSONResponse:
    # FastAPI's own reply repeats the input, which can be large or not valid JSON.
    problems = [f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()[:4]]
    detail = "; ".join(problems) + ". Send JSON, as application/json, in the shape that /docs shows."
    return JSONResponse({"detail": _text(detail)}, 422)


async def _refuse_input(_: Request, error: InputError) -> JSONResponse:
    return JSONResponse({"detail": _text(error)}, 422)


def _text(value: object) -> str:
    return str(value)[:1000].encode(errors="backslashreplace").decode()
