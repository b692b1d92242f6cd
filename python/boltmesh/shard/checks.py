"""The requests that `boltmesh serve` refuses.

mlx-lm would first notice these in the generation thread, which would then die or stall, and take
every other client's answer with it.
"""

from __future__ import annotations

from typing import Any

from mlx_lm import server

_MAX_NUMBER = 2**31
_MAX_DEPTH = 64
_MAX_STOP_BYTES = 4096
# `chat_template_kwargs` is for a template's variables, but also reaches the tokenizer's options.
_TOKENIZER_OPTIONS = {
    "chat_template",
    "max_length",
    "padding",
    "return_assistant_tokens_mask",
    "return_tensors",
    "tokenizer_kwargs",
    "truncation",
}


def check_form(body: dict[str, Any], is_chat: bool) -> None:
    level: list[Any] = [body]
    for _ in range(_MAX_DEPTH):
        values = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for each in values for value in each if isinstance(value, (dict, list))]
    if level:
        raise ValueError(f"the request is nested more than {_MAX_DEPTH} deep")
    if body.get("n", 1) != 1:
        raise ValueError("n must be 1; send one request for each answer")
    messages = body.get("messages")
    if not is_chat:
        if not isinstance(body.get("prompt"), str):
            raise ValueError("prompt must be a string")
    elif not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError("messages must be a list of objects, each with a role and its content")
    variables = body.get("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise ValueError("chat_template_kwargs must be an object")
    if options := _TOKENIZER_OPTIONS.intersection(variables):
        raise ValueError(f"chat_template_kwargs cannot set {min(options)}")


def _is_message(message: object) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, dict) for part in content)
    return content is None or isinstance(content, str)


def check_images(messages: list[dict[str, Any]]) -> None:
    for part in server._image_parts(messages):
        if not str(server._image_url(part)).startswith("data:"):
            raise ValueError("images must be data: URLs, since this server fetches nothing")


def check_sampling(args: Any, vocabulary: int) -> None:
    stop = args.stop_words
    if not isinstance(stop, list) or not all(isinstance(word, str) and word for word in stop):
        raise ValueError("stop must be a string or a list of strings, none of them empty")
    if len("".join(stop).encode()) > _MAX_STOP_BYTES:
        raise ValueError(f"stop must have at most {_MAX_STOP_BYTES} bytes in all")
    if args.sampling.top_k >= vocabulary:
        raise ValueError(f"top_k must be below {vocabulary}")
    if args.sampling.xtc_threshold > 0.5:
        raise ValueError("xtc_threshold must be at most 0.5")
    biases = args.logits.logit_bias or {}
    if not all(0 <= token < vocabulary for token in biases):
        raise ValueError(f"the tokens of logit_bias must be from 0 to {vocabulary - 1}")
    numbers = [*vars(args.sampling).items(), *vars(args.logits).items()]
    for name, value in numbers + [("logit_bias", bias) for bias in biases.values()]:
        if isinstance(value, (int, float)) and not abs(value) < _MAX_NUMBER:
            raise ValueError(f"{name} is too large")


def check_length(tokens: int, context: int, is_exact: bool = True) -> None:
    if tokens >= context:
        raise ValueError(
            f"the prompt has {'' if is_exact else 'at least '}{tokens} tokens, and the maximum "
            f"context length is {context}; shorten it, or start boltmesh serve with a larger "
            "--context"
        )


def characters(request: Any, args: Any) -> int:
    """How much text a prompt has, without its images."""
    texts = [request.prompt, request.tools, args.chat_template_kwargs]
    for message in request.messages:
        content = message.get("content")
        texts += [part.get("text") for part in content] if isinstance(content, list) else [content]
        texts.append(message.get("tool_calls"))
    return _characters(texts)


def _characters(value: object) -> int:
    if isinstance(value, (dict, list)):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
