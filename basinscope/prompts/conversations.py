"""Normalizes OpenAI and ShareGPT conversations to messages with a `role` and a string `content`."""

from typing import Any

from basinscope.core.errors import InputError

type Message = dict[str, Any]

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")}
_TEXT_PART_TYPES = ("text", "input_text", "output_text")


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and ("role" in item or {"from", "value"} <= item.keys())


def normalize_messages(items: list[Message], location: str) -> list[Message]:
    messages = [_normalize_message(item, location) for item in items]
    is_valid = all(isinstance(item.get("role"), str) and isinstance(item.get("content"), str) for item in messages)
    if not is_valid or not any(item["role"] == "user" for item in messages):
        raise InputError(
            f'{location} needs messages with a "role" and a text "content" (or ShareGPT\'s "from" and "value"), '
            'one of them from "user".'
        )
    return messages


def _normalize_message(item: Message, location: str) -> Message:
    # Arrow gives every message the keys of all the others, as nulls, and templates test for a key's presence.
    message = {key: value for key, value in item.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        sender = message.pop("from")
        message |= {"role": _SHAREGPT_ROLES.get(sender.casefold(), sender), "content": message.pop("value", None)}
    if isinstance(parts := message.get("content"), list):
        message["content"] = "".join(_get_part_text(part, location) for part in parts)
    return message


def _get_part_text(part: Any, location: str) -> str:
    part_type = part.get("type") if isinstance(part, dict) else type(part).__name__
    if part_type not in _TEXT_PART_TYPES or not isinstance(part.get("text"), str):
        raise InputError(
            f"{location} has a content part of type {str(part_type)[:40]!r} with no text. "
            'Only parts such as {"type": "text", "text": "..."} are supported.'
        )
    return part["text"]
