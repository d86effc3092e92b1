"""Model loading, tokenization and the inference engine."""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import InputError
from basinscope.core.types import Dtype

if TYPE_CHECKING:
    from basinscope.model.loading import Model

# A `type` alias is evaluated lazily, so `inspect.signature` works without importing torch.
type LoadedModel = Model
type ModelSource = str | os.PathLike[str] | Model
type AdapterSource = str | os.PathLike[str]


class ModelCache:
    """The models of a batch. Only the one that was requested last keeps its weights in memory."""

    def __init__(self) -> None:
        self._models: dict[Hashable, Model] = {}

    def get_model(self, arguments: Hashable, create_model: Callable[[], Model]) -> Model:
        if arguments not in self._models:
            # Different arguments, such as a branch and its commit, can resolve to one model.
            model = create_model()
            resolved = model.name, model.revision, model.adapter, model.device, model.dtype, model.trust_remote_code
            self._models[arguments] = self._models.setdefault(("resolved", resolved), model)
        self.unload(keep=self._models[arguments])
        return self._models[arguments]

    def unload(self, keep: Model | None = None) -> None:
        for model in self._models.values():
            if model is not keep:
                model.unload()


current_model_cache: ContextVar[ModelCache | None] = ContextVar("current_model_cache", default=None)


@document_parameters
def load_model(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    adapter: AdapterSource | None = None,
    device: str = "auto",
    dtype: Dtype = "auto",
    trust_remote_code: bool = False,
    allow_other_model: bool = False,
) -> LoadedModel:
    """Open a causal language model. Its weights load on first use, and then stay in memory.

    Parameters
    ----------
    name
        A Hugging Face name, or a checkpoint's directory. A LoRA adapter's name or directory loads its base model too.
    adapter
        A LoRA adapter to apply: a directory, or a Hugging Face name with an optional `@revision`.
    allow_other_model
        Accept an adapter whose config names another base model, if the shapes match.

    Returns
    -------
    Model
        Pass it as `model` to several functions, to load the weights only once.

    Examples
    --------
    >>> model = basinscope.load_model("openai-community/gpt2")
    >>> basinscope.capture_prompts("prompts.csv", model, "run.zarr")
    """
    adapter_name = None if adapter is None else os.fspath(adapter)
    arguments = os.fspath(name), revision, device, dtype, trust_remote_code, adapter_name, allow_other_model
    with require_model_extra():  # a model with an adapter also imports peft
        from basinscope.model.loading import Model

        if cache := current_model_cache.get():
            return cache.get_model(arguments, lambda: Model(*arguments))
        return Model(*arguments)


@contextmanager
def require_model_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(
            f'This needs the [model] extra ({error}). Reinstall basinscope with it, as in: pip install ".[model]"'
        ) from error
