"""A store together with the model that it was captured from. Every injection method runs in a session."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.hub import is_pinned_name
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.core.types import Dtype
from basinscope.injection.model_identity import describe_model, get_description_key
from basinscope.injection.replay import check_model, is_imported, measure_replay_error, resolve_model
from basinscope.model import AdapterSource, ModelSource, load_model
from basinscope.model.chat_template import Messages
from basinscope.model.checkpoint import Repository
from basinscope.model.formatting import PromptFormat, RowFormatter, create_renderer, encode_prompts
from basinscope.model.metadata_cache import read_metadata, write_metadata
from basinscope.model.requests import Request, Response
from basinscope.prompts.fields import FieldTemplate, uses_legacy_rendering
from basinscope.store.chat_time import get_chat_time
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.result_cache import ResultContext
from basinscope.store.schema.manifest import ActivationKey

if TYPE_CHECKING:
    from basinscope.model.loading import Model

_TEXT_PLACEHOLDER = "basinscope7text7placeholder"
_FORMAT_OPTIONS = ("chat", "system", "prefill", "chat_options", "bos")


class ModelOptions(TypedDict, total=False):
    """The keywords that every injection function passes to `InjectionSession`, which has their defaults."""

    model: ModelSource | None
    revision: str | None
    adapter: AdapterSource | None
    device: str
    dtype: Dtype
    trust_remote_code: bool
    progress: bool


def document_injection[F: Callable[..., Result]](function: F) -> F:
    """`document_parameters` for a function that ends with `**model_options`, which its signature then lists by name."""
    declared, session_parameters = signature(function), signature(InjectionSession).parameters
    options = [session_parameters[name].replace(kind=Parameter.KEYWORD_ONLY) for name in ModelOptions.__annotations__]
    vars(function)["__signature__"] = declared.replace(parameters=[*list(declared.parameters.values())[:-1], *options])
    return document_parameters(function)


class InjectionSession:
    """Opens the store at once, and the model on first use, so that a cached result needs no torch."""

    loads_blocks = True

    def __init__(
        self,
        store: StoreLike,
        model: ModelSource | None = None,
        *,
        revision: str | None = None,
        adapter: AdapterSource | None = None,
        device: str = "auto",
        dtype: Dtype = "auto",
        trust_remote_code: bool = False,
        progress: bool = False,
    ) -> None:
        self.store, self.show_progress = open_store(store), progress
        self._model_source, self._revision, self._adapter = model, revision, adapter
        self._load_options: dict[str, Any] = {"device": device, "dtype": dtype, "trust_remote_code": trust_remote_code}

    @cached_property
    def model(self) -> Model:
        """Loading can take minutes, so validate every other argument before the first access."""
        source, revision, adapter = self._resolved_source
        if isinstance(source, str | os.PathLike):
            # A captured store's fingerprint identifies the adapter's base model better than its name does.
            allow_other_model = not is_imported(self.store)
            source = load_model(
                source, revision=revision, adapter=adapter, allow_other_model=allow_other_model, **self._load_options
            )
        self._check_model(source)
        return source

    def _check_model(self, model: Model) -> None:
        check_model(self.store, model)

    @cached_property
    def _resolved_source(self) -> tuple[ModelSource, str | None, AdapterSource | None]:
        """The model, revision and adapter, each of which defaults to the store's."""
        source, revision = resolve_model(self.store, self._model_source, self._revision)
        stored_adapter = self.store.provenance.get("adapter")
        if not isinstance(source, str | os.PathLike):
            if self._adapter is not None:
                raise InputError("The model is already loaded, so --adapter cannot be applied. Pass it to load_model.")
            return source, revision, None
        if self._adapter is not None or not stored_adapter:
            return source, revision, self._adapter
        if self._model_source is not None and Repository(source, revision).is_adapter():
            return source, revision, None
        # A packed store keeps only a local directory's base name, which must not resolve to an adapter on the Hub.
        if not (
            is_pinned_name(stored_adapter) or (Path(stored_adapter).is_absolute() and Path(stored_adapter).is_dir())
        ):
            raise InputError(f"The store was captured with the adapter {stored_adapter!r}. Pass its path as --adapter.")
        return source, revision, stored_adapter

    def describe_model(self, before_load: Callable[[], object] = lambda: None) -> dict[str, Any]:
        """Return the model's `identity` and `provenance`, from the disk cache if the model is not loaded yet."""
        if "model" not in vars(self):
            if self._description_key and (description := read_metadata(self._description_key)):
                return description
            before_load()
        return self._loaded_description

    @cached_property
    def _description_key(self) -> object:
        """None for a `Model` that the caller has loaded."""
        source, revision, adapter = self._resolved_source
        if isinstance(source, str | os.PathLike):
            return get_description_key(source, revision, adapter=adapter, **self._load_options)
        return None

    @cached_property
    def _loaded_description(self) -> dict[str, Any]:
        key = self._description_key  # computed first, so that a file that changes during the load invalidates the entry
        description = describe_model(self.model, download=self.loads_blocks)
        if key:
            write_metadata(key, description)
        return description

    def run_requests(self, requests: Sequence[Request], label: str | None = None) -> list[Response]:
        """Run `requests` in the engine, with a progress bar if `label` is given."""
        engine = self.model.engine
        with track_progress(label or "", len(requests), self.show_progress and label is not None) as progress_callback:
            return engine.run(requests, progress_callback)

    def generate_texts(self, requests: Sequence[Request], label: str) -> tuple[list[Response], list[str]]:
        """Run `requests`, and return the responses and their decoded continuations."""
        responses = self.run_requests(requests, label)
        pairs = zip(requests, responses, strict=True)
        return responses, [self.model.decode_continuation(request.tokens, r.new_tokens) for request, r in pairs]

    @property
    def is_legacy(self) -> bool:
        """Whether new prompts are rendered as in releases up to 0.3.0, which captured the stored ones."""
        return uses_legacy_rendering(self.store.provenance)

    @property
    def has_template(self) -> bool:
        return bool(self.store.manifest.options.get("template"))

    @cached_property
    def stored_format(self) -> PromptFormat:
        """The chat and BOS settings of the store's capture, with their fields not filled in."""
        options = self.store.manifest.options
        return PromptFormat(**{key: options[key] for key in _FORMAT_OPTIONS if key in options})

    @cached_property
    def formatter(self) -> RowFormatter:
        return RowFormatter(self.stored_format, self.store.manifest.columns, is_legacy=self.is_legacy)

    def encode(
        self, prompts: Sequence[str | Messages], *, raw: bool = False, row_formats: Sequence[PromptFormat] | None = None
    ) -> list[list[int]]:
        """Return each prompt's token ids, with the chat settings of the store's capture unless `raw`."""
        prompt_format = PromptFormat(bos=self.stored_format.bos) if raw else self.formatter.shared_format
        chat_time = self.resolve_chat_time(prompt_format) if prompt_format.chat and prompts else None
        names = [str(prompt)[:40] for prompt in prompts]
        encoded = encode_prompts(self.model, names, prompts, prompt_format, chat_time, row_formats)
        return [prompt.ids for prompt in encoded]

    def resolve_chat_time(self, prompt_format: PromptFormat) -> datetime | None:
        """Return the time at which the store's prompts were rendered, if the chat template reads the clock."""
        if self.model.chat_template != self.store.provenance.get("chat_template"):
            raise InputError(
                f"The chat template of {self.model.name!r} is not the one that the store was captured with. Use the "
                "model and revision that info shows, or pass --raw with text that is already formatted."
            )
        renderer = create_renderer(self.model, prompt_format)
        if not renderer.reads_clock:
            return None
        if (chat_time := get_chat_time(self.store, renderer.infer_time)) is None:
            raise InputError(
                "The chat template reads the clock, and the store has no capture time, so new prompts would get "
                "different tokens. Capture again with --overwrite, or pass --raw with text that is already formatted."
            )
        return chat_time

    def fill_template(self, texts: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return `texts` inside the store's `--template`, and any notes. A text that matches it is unchanged."""
        template = self.store.manifest.options.get("template")
        if not template or not texts:
            return list(texts), []
        parts = []
        with suppress(InputError):  # the template has other fields
            parsed = FieldTemplate.parse("--template", template, ["text"], is_legacy=self.is_legacy)
            parts = parsed.fill({"text": _TEXT_PLACEHOLDER}, "A prompt").split(_TEXT_PLACEHOLDER)
        if len(parts) != 2:
            return list(texts), ["The store's --template has other fields than one {text}, so prompts ran as given."]
        prefix, suffix = parts
        is_filled = [text.startswith(prefix) and text.endswith(suffix) for text in texts]
        return [text if filled else prefix + text + suffix for text, filled in zip(texts, is_filled, strict=True)], []

    def get_stored_prompt(self, row: int, token_choice: str = "last") -> tuple[list[int], int]:
        """Return the token ids of the prompt in `row`, and the position that `token_choice` selects."""
        if not is_imported(self.store):
            return self.store.tokens.get_ids(row), self.store.tokens.get_position(token_choice, row)
        if not (text := self.store.prompts["text"].iloc[row]):
            raise InputError("The store has no prompt text. Import the vectors again with `import --prompts`.")
        (token_ids,) = self.encode([text])
        return token_ids, len(token_ids) - 1

    def require_context(self, names: Sequence[str], token_ids: Sequence[Sequence[int]], max_new_tokens: int) -> None:
        """Raise if a prompt and `max_new_tokens` more tokens exceed the model's context length."""
        for name, ids in zip(names, token_ids, strict=True):
            if (remaining := self.model.clamp_max_new_tokens(ids, max_new_tokens)) < max_new_tokens:
                raise InputError(
                    f"Prompt {name[:40]!r} leaves {remaining} token(s) of the model's context. Lower --max-new-tokens."
                )

    def create_context(self, key: ActivationKey, check_inputs: Callable[[], object] = lambda: None) -> InjectionContext:
        return InjectionContext(self.store.results, [key], self, check_inputs)


@dataclass
class InjectionContext(ResultContext):
    """Keys a result on the model's identity, and runs the replay check on `activation_keys[0]` before computing it.

    A cache hit must not import torch, so only `compute` and `check_inputs` may access `session.model`.
    """

    session: InjectionSession
    check_inputs: Callable[[], object]
    """Validation that needs the tokenizer. It runs before the weights are loaded."""

    def get_cache_key(self) -> list[Any]:
        manifest, identity = self.session.store.manifest, self.session.describe_model(self.check_inputs)["identity"]
        # Together, these determine the token ids of every prompt.
        return [identity, manifest.options, manifest.chat_time, manifest.table_checksums.get("tokens/ids")]

    def compute_result(self, compute: Callable[[], Result]) -> Result:
        self.check_inputs()
        store, model, key = self.session.store, self.session.model, self.activation_keys[0]
        replay_key = "replay", key, self.session.describe_model()["identity"]
        if replay_key not in store.memory_cache:
            store.memory_cache[replay_key] = None if is_imported(store) else measure_replay_error(store, model, key)
        result = compute()
        result.summary |= {"dtype": model.dtype, "replay_error": store.memory_cache[replay_key]}
        result.summary["notes"] = [*result.summary.get("notes", ()), *model.engine.fast_paths.list_notes()]
        return result

    def finalize_result(self, result: Result) -> None:
        result.source = self.session.store
        if is_imported(self.session.store):
            result.summary["notes"].append("The store was imported, so its vectors are not verified against the model.")
