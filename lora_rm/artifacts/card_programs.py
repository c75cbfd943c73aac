"""The part of a model card that shows how to get the same rewards in other programs.

Each of them has a shorter call that runs and gives other numbers, so each example says what to avoid.
"""

from collections.abc import Iterator

from lora_rm.artifacts.card_outputs import code, plain_lines
from lora_rm.artifacts.manifest import Manifest

_EXAMPLE = 'prompt, responses = "What is 2 + 2?", ["4", "5"]'
_CHATS = (
    'chats = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": r}] for r in responses]'
)
_INPUTS = {
    "chat": f"""{_CHATS}
inputs = tokenizer.apply_chat_template(chats, padding=True, return_dict=True, return_tensors="pt")""",
    "pair": 'inputs = tokenizer([prompt] * len(responses), responses, padding=True, return_tensors="pt")',
}
_TRANSFORMERS = """\
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

name = {name}
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)

{example}
{inputs}
with torch.no_grad():
{outputs}
"""
_PIPELINE = """\
from transformers import pipeline

classify = pipeline("text-classification", model={name}, dtype="float32", function_to_apply="none")
{example}
{call}
rewards = [result["score"]{offset} for result in results]
"""
_PIPELINE_CALLS = {
    "chat": f"""{_CHATS}
texts = classify.tokenizer.apply_chat_template(chats, tokenize=False)
results = classify(texts, add_special_tokens=False)""",
    "pair": 'results = classify([{"text": prompt, "text_pair": response} for response in responses])',
}
_CROSS_ENCODER = """\
import torch
from sentence_transformers import CrossEncoder

model = CrossEncoder({name}, activation_fn=torch.nn.Identity(), model_kwargs={{"dtype": "float32"}})
{example}
{call}{offset}
"""
_CROSS_ENCODER_CALLS = {
    "chat": f"{_CHATS}\nrewards = model.predict(chats)",
    "pair": "rewards = model.predict([(prompt, response) for response in responses])",
}
_VLLM = """\
from vllm import LLM, PoolingParams

llm = LLM({name}, runner="pooling")
{example}
{chats}
tokens = llm.get_tokenizer().apply_chat_template(chats, tokenize=True, return_dict=False)
results = llm.encode(
    [{{"prompt_token_ids": ids}} for ids in tokens],
    pooling_task="classify",
    pooling_params=PoolingParams(use_activation=False),
)
rewards = [result.outputs.data.item(){offset} for result in results]
"""
_PEFT = """\
import torch
from peft import PeftConfig, PeftModel
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer{imports}

name = {name}
tokenizer, adapter = AutoTokenizer.from_pretrained(name), PeftConfig.from_pretrained(name)
config = AutoConfig.from_pretrained(adapter.base_model_name_or_path, revision=adapter.revision)
config = config.get_text_config()  # Of a multimodal base, only the text tower is used.
config.update({{"num_labels": {labels}, "pad_token_id": tokenizer.pad_token_id}}){layers}
base = AutoModelForSequenceClassification.from_pretrained(
    adapter.base_model_name_or_path,
    revision=adapter.revision,
    config=config,
    key_mapping={{r"^language_model\\.model\\.": "model.", r"^model\\.language_model\\.": "model."}},
    dtype=torch.float32,
    attn_implementation="eager",{quantization}
)
model = PeftModel.from_pretrained(base, name)

{example}
{inputs}
inputs = inputs.to(base.device)
with torch.no_grad():
{outputs}
"""
# transformers' cache fails in a hybrid that is left with no attention layer.
_FEWER_BLOCKS = """
config.update({{"num_hidden_layers": {layers}, "use_cache": False}})"""
_QUANTIZATION = """
    quantization_config=BitsAndBytesConfig(
        {storage}
        llm_int8_skip_modules=adapter.modules_to_save,
    ),"""
_4_BITS = """load_in_4bit=True,
        bnb_4bit_quant_type="{kind}",
        bnb_4bit_use_double_quant={double},"""
_8_BITS = """load_in_8bit=True,
        llm_int8_threshold=0.0,"""


def _block(template: str, manifest: Manifest, name: str, **parts: object) -> str:
    offset = f" + {manifest.offset!r}" if manifest.offset else ""
    shared = {
        "name": name,
        "example": _EXAMPLE,
        "offset": offset,
        "inputs": _INPUTS[manifest.encoding.style],
        "outputs": plain_lines(manifest.readout, offset),
    }
    return f"```python\n{template.format(**shared | parts)}```"


def transformers_example(manifest: Manifest, name: str) -> str:
    """`name` is the model's name as Python spells it."""
    return _block(_TRANSFORMERS, manifest, name)


def programs_section(manifest: Manifest, name: str) -> Iterator[str]:
    if manifest.kind == "merged" and not manifest.info.get("plain_transformers", True):
        return  # The card's limits say why.
    yield "## In other programs"
    if manifest.kind == "adapter":
        yield from _for_adapter(manifest, name)
    elif manifest.readout.attributes:
        yield (
            "No single output of this model is the reward. For `pipeline`, `CrossEncoder` or vLLM, merge the "
            "adapter again without `--keep-attributes`."
        )
    else:
        yield from _for_merged(manifest, name)
    if probes := manifest.probes:
        (prompt, response), reward = probes.texts[0], probes.rewards[0] + manifest.offset
        yield (
            f"To check any program: for the prompt {code(prompt)}, the response {code(response)} gets about "
            f"{reward:.3f}."
        )
    yield "There is no GGUF or MLX export. On a Mac, lora_rm uses the CPU."


def _for_merged(manifest: Manifest, name: str) -> Iterator[str]:
    style = manifest.encoding.style
    is_chat = style == "chat"
    warning = (
        ' The text must be templated: `{"text": ..., "text_pair": ...}` gives wrong rewards, with no error.'
    )
    yield "**`pipeline`.**" + (warning if is_chat else " The prompt and the response are a text pair.")
    yield _block(_PIPELINE, manifest, name, call=_PIPELINE_CALLS[style])
    warning = " Give it messages: `(prompt, response)` tuples give wrong rewards, with no error."
    yield "**`CrossEncoder`.** Without the identity, it returns the reward's sigmoid." + warning * is_chat
    yield _block(_CROSS_ENCODER, manifest, name, call=_CROSS_ENCODER_CALLS[style])
    if is_chat:
        yield "**vLLM.** Token ids avoid a second start token. lora_rm's tests do not run this example."
        yield _block(_VLLM, manifest, name, chats=_CHATS)


def _for_adapter(manifest: Manifest, name: str) -> Iterator[str]:
    yield (
        "For vLLM, `pipeline` or `CrossEncoder`, merge first: the merged folder's card has code for each. "
        "Given this adapter, vLLM returns a sigmoid unless `use_activation` is false, and by default it does "
        "not quantize the base."
    )
    if manifest.layers:
        yield (
            f"This adapter needs a base with only its lowest {manifest.layers} blocks. A program that loads "
            "them all gives wrong rewards, with no error."
        )
    if obstacle := _peft_obstacle(manifest):
        yield f"peft alone does not give this model's rewards, since {obstacle}."
        return
    kind, note, parts = manifest.quantization, "", {"imports": "", "quantization": ""}
    if kind != "none":
        storage = _4_BITS.format(kind=kind, double=manifest.double_quantization)
        parts = {
            "imports": ", BitsAndBytesConfig",
            "quantization": _QUANTIZATION.format(storage=_8_BITS if kind == "int8" else storage),
        }
        note = f" The adapter was trained on {kind} weights. On others it gives wrong rewards, with no error."
    if kind == "int8":
        note += (
            " bitsandbytes also rounds the activations, which lora_rm does not, so rewards are only close."
        )
    yield f"**peft.** transformers reports that the base has no head; the adapter then brings it.{note}"
    outputs = plain_lines(manifest.readout, f" + {manifest.offset!r}" if manifest.offset else "")
    outputs = outputs.replace(".logits", ".logits.cpu()").replace("model.config.id2label", "the attributes")
    layers = _FEWER_BLOCKS.format(layers=manifest.layers) if manifest.layers else ""
    labels = len(manifest.readout.attributes) or 1
    yield _block(_PEFT, manifest, name, outputs=outputs, labels=labels, layers=layers, **parts)


def _peft_obstacle(manifest: Manifest) -> str | None:
    if manifest.info.get("lacks_classifier"):
        return "transformers has no sequence classifier for this base"
    if manifest.pooling == "mean":
        return "it reads the last token, and this model averages over the response"
    if manifest.encoding.new_tokens:
        return "it would fill the new tokens' embeddings differently"
    if manifest.quantized_experts:
        return "transformers leaves the experts unquantized"
    if manifest.base.fingerprint.startswith("random-"):
        return "the base has random weights"
    return None
