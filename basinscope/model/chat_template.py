"""Renders a chat template as transformers does, without torch, at a fixed time, and refuses to drop input."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cache, lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from basinscope.core.errors import InputError, format_choices, summarize_error

Messages = list[dict[str, Any]]
TemplateSource = str | dict[str, str]
"""One template, or several by name."""

_MARKER = "basinscope7marks7message7{}7"
_RESERVED_VARIABLES = {"messages", "add_generation_prompt", "raise_exception", "strftime_now"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_REASONING_START, _REASONING_END = "<think>", "</think>"
_MAX_STORE_AGE_DAYS = 3_650
_PROBE_ROLES = {"user": ("user",), "system": ("system", "user"), "assistant": ("user", "assistant")}
_BOOLEAN_SPELLINGS = {
    **dict.fromkeys(("1", "true", "yes", "y", "on", "enable", "enabled"), True),
    **dict.fromkeys(("0", "false", "no", "n", "off", "disable", "disabled", "none", ""), False),
}


class ChatRenderer:
    def __init__(
        self, source: TemplateSource, special_tokens: Mapping[str, Any], options: Mapping[str, Any], time: datetime
    ) -> None:
        """`options` are template variables, apart from `chat_template`, which selects a template by name."""
        self._options = {name: value for name, value in options.items() if name != "chat_template"}
        self._template, self._variable_names, self._boolean_names = _compile_template(_select_template(source, options))
        self._context = {"tools": None, "documents": None, **special_tokens, **self._options}
        self._settable_names = self._variable_names - _RESERVED_VARIABLES
        self._time = time
        self._needs_parts = cache(self._probe_content_parts)
        # Prompts that differ only in their text have the same marked conversation.
        self._render_json = lru_cache(256)(lambda messages_json: self._render_messages(json.loads(messages_json)))

    @property
    def reads_clock(self) -> bool:
        return "strftime_now" in self._variable_names

    def check_options(self) -> None:
        if unused_options := sorted(self._options.keys() - self._settable_names):
            accepted = format_choices(sorted(self._settable_names)) or "none"
            raise InputError(
                f"--chat-option {unused_options[0]} would have no effect on this chat template. Remove it, or use a "
                f"variable that the template reads: {accepted}."
            )

    def check_boolean_options(self) -> None:
        """Refuse a value such as 0 or "no" that the template would read as the opposite boolean, or as neither."""
        for name, value in self._options.items():
            if isinstance(value, bool):
                continue
            part_roles = ["user"] if self._needs_parts("user") else []
            given, if_true, if_false = (
                self._render_probe(["user"], part_roles, **{name: item}) for item in (value, True, False)
            )
            expected = _BOOLEAN_SPELLINGS.get(str(value).strip().casefold())
            is_opposite = expected is not None and given == (if_false if expected else if_true)
            is_neither = expected is None and name in self._boolean_names and given in (if_true, if_false)
            if if_true != if_false and (is_opposite or is_neither):
                raise InputError(
                    f"The chat template would read --chat-option {name}={value} as {str(given == if_true).lower()}. "
                    f"Pass {name}=true or {name}=false."
                )

    def render_prompt(self, prompt_id: str, messages: Messages, prefill: str | None) -> tuple[str, int]:
        """Return the text to tokenize, and the character at which the last user message ends, or 0 if unknown."""
        if prefill and messages[-1]["role"] == "assistant":
            raise InputError(f"Prompt {prompt_id!r} ends with an assistant message. Remove it, or leave out --prefill.")
        user_index = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
        try:
            text = self._render_messages(messages)
            # Templates trim and rewrite text, so a message is located by rendering a marker in its place.
            all_marked = self._render_json(json.dumps(_mark_messages(messages, range(len(messages))), default=str))
            user_marked = self._render_json(json.dumps(_mark_messages(messages, [user_index]), default=str))
            _, separator, suffix = user_marked.rpartition(_MARKER.format(user_index))
            user_end = len(text) - len(suffix) if separator and text.endswith(suffix) else 0
            text = self._add_prefill(text, messages, prefill) if prefill else text
        except Exception as error:  # a template can raise any exception
            raise InputError(
                f"The chat template refused prompt {prompt_id!r}: {summarize_error(error)}. Check its roles "
                "and the options."
            ) from error
        for index, message in enumerate(messages):
            if message.get("content") and _MARKER.format(index) not in all_marked:
                raise InputError(
                    f"The chat template would drop message {index + 1} of prompt {prompt_id!r} (role "
                    f"{message['role']!r}, {str(message['content'])[:40]!r}). Give it a role and a position that the "
                    "template renders, or remove it."
                )
        return text, user_end

    def infer_time(self, rendered_texts: Sequence[str]) -> datetime | None:
        """Return the latest date whose formatted values occur in all `rendered_texts`, or None if there is none."""
        formats: list[str] = []

        def record_format(time_format: str) -> str:
            formats.append(time_format)
            return self._time.strftime(time_format)

        self._render_template([{"role": "user", "content": "Hello"}], True, record_format)
        # Another time zone can be up to two calendar days ahead.
        for age_days in (0, -1, -2, *range(1, _MAX_STORE_AGE_DAYS)):
            time = self._time - timedelta(days=age_days)
            if all(
                _contains_date(text, time.strftime(time_format)) for time_format in formats for text in rendered_texts
            ):
                return time
        return None

    def _render_messages(self, messages: Messages) -> str:
        """End with the text of a final assistant message, or else with the generation prompt."""
        *earlier, final = messages
        if final["role"] != "assistant" or final.get("tool_calls"):
            return self._render_template(messages, final["role"] != "assistant", self._time.strftime)
        end_marker = _MARKER.format("end")
        continued = [*earlier, {**final, "content": f"{final.get('content') or ''}{end_marker} "}]
        text, separator, suffix = self._render_template(continued, False, self._time.strftime).rpartition(end_marker)
        if not separator:
            raise TemplateError("it drops the final assistant message")
        # A template that trims the space after the marker would have trimmed the message's own.
        return text if suffix.startswith(" ") else text.rstrip()

    def _add_prefill(self, text: str, messages: Messages, prefill: str) -> str:
        """A prefill starts the answer, also where the generation prompt opens a reasoning block."""
        if not text.rstrip().endswith(_REASONING_START):
            return text + prefill
        if prefill.startswith(_REASONING_START):
            return text.rstrip().removesuffix(_REASONING_START) + prefill
        if _REASONING_END in prefill:
            return text + prefill
        answer_marker = _MARKER.format("answer")
        rendered_with_answer = self._render_messages([*messages, {"role": "assistant", "content": answer_marker}])
        return rendered_with_answer.removesuffix(answer_marker) + prefill

    def _probe_content_parts(self, role: str) -> bool:
        """Whether the template renders the content of `role` only as a list of parts, as multimodal ones may."""
        if role not in _PROBE_ROLES:
            return self._needs_parts("user")
        roles, marker = _PROBE_ROLES[role], _MARKER.format(role)
        part_roles = ["user"] if role != "user" and self._needs_parts("user") else []
        as_text, as_parts = self._render_probe(roles, part_roles), self._render_probe(roles, [*part_roles, role])
        return marker not in as_text and marker in as_parts

    def _render_probe(self, roles: Sequence[str], part_roles: Collection[str] = (), /, **options: Any) -> str:
        """Render a marker for each role. Empty if the template raises."""
        messages = [
            _normalize_message({"role": role, "content": _MARKER.format(role)}, role in part_roles) for role in roles
        ]
        try:
            return self._run_template(messages, roles[-1] != "assistant", self._time.strftime, options)
        except Exception:  # a template can raise any exception
            return ""

    def _render_template(
        self, messages: Messages, add_generation_prompt: bool, strftime_now: Callable[[str], str]
    ) -> str:
        messages = [_normalize_message(message, self._needs_parts(message["role"])) for message in messages]
        return self._run_template(messages, add_generation_prompt, strftime_now, {})

    def _run_template(
        self,
        messages: Messages,
        add_generation_prompt: bool,
        strftime_now: Callable[[str], str],
        options: Mapping[str, Any],
    ) -> str:
        return self._template.render(
            {**self._context, **options},
            messages=messages,
            add_generation_prompt=add_generation_prompt,
            raise_exception=_raise_template_error,
            strftime_now=strftime_now,
        )


def _mark_messages(messages: Messages, indices: Sequence[int]) -> Messages:
    return [
        {**message, "content": _MARKER.format(index)} if index in indices else message
        for index, message in enumerate(messages)
    ]


def _normalize_message(message: dict[str, Any], as_parts: bool) -> dict[str, Any]:
    """As transformers does: drop null values, and provide the reasoning under both keys that templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    if as_parts and "content" in message:
        message["content"] = [{"type": "text", "text": message["content"]}]
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _contains_date(text: str, date: str) -> bool:
    return date in text and re.search(rf"(?<!\d){re.escape(date)}(?!\d)", text) is not None


def _select_template(source: TemplateSource, options: Mapping[str, Any]) -> str:
    requested = options.get("chat_template")
    if isinstance(source, str):
        return str(requested or source)
    name = requested or ("tool_use" if options.get("tools") is not None and "tool_use" in source else "default")
    if name not in source:
        raise InputError(
            f"The model has no chat template named {name!r}. Pass --chat-option chat_template=NAME, with one of "
            f"{format_choices(source)}."
        )
    return source[name]


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant text for training masks, and renders its body unchanged."""

    tags = {"generation"}  # noqa: RUF012 (the attribute that Jinja reads)

    def parse(self, parser: Parser) -> nodes.Node:
        line_number = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line_number)


@lru_cache(16)
def _compile_template(source: str) -> tuple[Template, set[str], set[str]]:
    """Return the template, the names of the variables that it reads, and those that it tests with `is false`."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _dump_json
    try:
        tree = environment.parse(source)
        tested = (test.node for test in tree.find_all(nodes.Test) if test.name in ("true", "false"))
        boolean_names = {node.name for node in tested if isinstance(node, nodes.Name)}
        return environment.from_string(source), meta.find_undeclared_variables(tree), boolean_names
    except TemplateError as error:
        raise InputError(
            f"The chat template is invalid: {summarize_error(error)}. Fix it, or leave out --chat."
        ) from error


def _dump_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` of transformers. Jinja's own escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)
