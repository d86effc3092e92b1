"""Normalizes OpenAI and ShareGPT conversations to messages with a `role` and a string `content`."""

import json
import re
import unicodedata
from typing import Any

from basinscope.core.errors import InputError

type Message = dict[str, Any]

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_SHAREGPT_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")}
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= _SHAREGPT_ROLES | {"model": "assistant"}
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_MESSAGE_START = r"""\s*\{\s*["'](role|content|from|value|name)["']\s*:"""


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or {"from", "value"} <= item.keys())


def parse_messages(value: Any, location: str, *, is_legacy: bool = False) -> list[Message] | None:
    """The messages in a cell, or None if it has none. A list of them, and each of its items, may be JSON text.

    With `is_legacy`, roles keep their spelling, as in releases up to 0.3.0.
    """
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        value = _decode_messages(value, location)
    elif isinstance(value, list):  # pandas gives text for Arrow's JSON type
        is_json = all(isinstance(item, str) and re.match(_MESSAGE_START, item) for item in value)
        value = [_decode_messages(item, location) for item in value] if is_json else value
    elif isinstance(value, dict):
        value = [value]
    if not (isinstance(value, list) and all(map(is_message, value))):
        return None
    if not any(item.keys() & {"content", "value"} for item in value):  # such as people with a role
        return None
    return [_normalize_message(item, location, is_legacy) for item in value]


def _decode_messages(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as error:
        if re.match(rf"\s*\[?{_MESSAGE_START}", text) and re.search(r"""["'](role|from)["']\s*:""", text):
            raise InputError(
                f"{location} has messages in invalid JSON. Write them with json.dumps, or use .jsonl."
            ) from error
        return None


def _normalize_message(item: Message, location: str, is_legacy: bool) -> Message:
    # Arrow gives every message the keys of all the others, as nulls, and templates test for a key's presence.
    message = {key: value for key, value in item.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        sender = message.pop("from")
        message |= {"role": _SHAREGPT_ROLES.get(sender.casefold(), sender), "content": message.pop("value", None)}
    if isinstance(parts := message.get("content"), list):
        message["content"] = "".join(_get_part_text(part, location) for part in parts)
    elif message.get("tool_calls"):
        message.setdefault("content", "")
    if not (isinstance(role := message.get("role"), str) and isinstance(message.get("content"), str)):
        raise InputError(
            f'{location} needs messages with a "role" and a text "content" (or ShareGPT\'s "from" and "value").'
        )
    if not is_legacy:  # a template would write "User" into the prompt as it is
        message["role"] = _ROLES.get(unicodedata.normalize("NFKC", role).casefold().strip(" .:"), role)
    return message


def _get_part_text(part: Any, location: str) -> str:
    part_type = part.get("type") if isinstance(part, dict) else type(part).__name__
    if part_type not in _TEXT_PART_TYPES or not isinstance(part.get("text"), str):
        raise InputError(
            f"{location} has a content part of type {str(part_type)[:40]!r} with no text. "
            'Only parts such as {"type": "text", "text": "..."} are supported.'
        )
    return part["text"]
