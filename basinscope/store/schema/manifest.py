"""The store's format: its manifest, and the arrays that a manifest implies. docs/format.md specifies it."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from basinscope.core import limits
from basinscope.core.errors import DamagedStoreError, InputError
from basinscope.core.hook_point import SITE_COMPONENTS
from basinscope.core.layers import Layer, Site, format_layers, get_hook_name, get_layer_depth
from basinscope.store.schema.checksums import HashAlgorithm, add_checksum, verify_checksum
from basinscope.store.schema.measures import MeasureColumn, MeasureKey
from basinscope.store.schema.nodes import ArraySpec, Compressor, GroupSpec, NodeSpec
from basinscope.store.schema.token_choices import TOKEN_CHOICE, get_choice_group_name, has_stored_positions

FORMAT_VERSION = 4
MANIFEST_KEY = "basinscope"
TOKEN_OFFSETS = "vectors/all/offsets"
TOKEN_CHUNK_ROWS = 256

_TEXT_CHUNK_ROWS = 1_024
_NUMBER_CHUNK_ROWS = 65_536
_TRAJECTORY_CHUNK_VALUES = 1 << 21


def get_positions_path(choice: str) -> str:
    return f"vectors/{get_choice_group_name(choice)}/positions"


@dataclass(frozen=True)
class ActivationKey:
    """One array of vectors: a token choice at a layer and site."""

    tokens: str
    layer: Layer
    site: Site = "resid"

    @property
    def path(self) -> str:
        return f"vectors/{get_choice_group_name(self.tokens)}/{get_hook_name(self.layer, self.site)}"

    @property
    def site_parameters(self) -> dict[str, Any]:
        """The `site` entry of a result's parameters or summary, which is omitted for the residual stream."""
        return {} if self.site == "resid" else {"site": self.site}


@dataclass(frozen=True)
class GenerationKey:
    """One array that `--generate` stores: the token ids, the text, or the states at a layer."""

    content: Layer | Literal["ids", "text"]

    @property
    def path(self) -> str:
        content = self.content
        return f"generated/{content if content == 'ids' or content == 'text' else get_hook_name(content)}"


ArrayKey = ActivationKey | GenerationKey | MeasureKey
"""An array that the model fills, one window at a time."""

CommitRecord = dict[str, tuple[int, str]]
"""For each array of a window: the number of committed prompts, and their checksum."""

_Layer = Annotated[int, Field(ge=0, le=limits.MAX_LAYER)] | Literal["embed"]
_Layers = Annotated[list[_Layer], Field(min_length=1, max_length=limits.MAX_LAYER + 2)]
_TokenChoice = Annotated[str, Field(pattern=TOKEN_CHOICE)]
_BlockLayers = Annotated[
    list[Annotated[int, Field(ge=0, le=limits.MAX_LAYER)]], Field(min_length=1, max_length=limits.MAX_LAYER + 1)
]
_Count = Annotated[int, Field(ge=0, le=limits.MAX_TOKENS)]


class GenerationSpec(BaseModel):
    steps: int = Field(ge=1, le=limits.MAX_STEPS)
    layers: list[_Layer] = Field(max_length=limits.MAX_LAYER + 2)

    def __str__(self) -> str:
        return f"{self.steps} steps at layers {format_layers(self.layers)}"


class HeadShape(BaseModel):
    """A `heads` vector is the concatenation of `count` heads of `width` values each."""

    count: int = Field(ge=1, le=limits.MAX_WIDTH)
    width: int = Field(ge=1, le=limits.MAX_WIDTH)


class CodeBlock(BaseModel):
    """The codes of consecutive windows. Each count is cumulative, up to the end of the block."""

    prompts: _Count
    rows: _Count
    entries: _Count
    source: str
    """The checksum of the vectors that were encoded."""
    checksum: str


class ReconstructionMetrics(BaseModel):
    """The quality of an SAE's reconstruction of the vectors."""

    explained_variance: float | None
    cosine: float
    relative_error: float
    active_features: float
    poor: bool


class CodeSet(BaseModel):
    """One SAE's codes of one array of vectors."""

    sae: str = Field(max_length=500)
    fingerprint: str = Field(pattern="^[0-9a-f]{64}$")
    architecture: str
    neuronpedia_id: str | None
    features: int = Field(ge=1, le=limits.MAX_FEATURES)
    tokens: _TokenChoice
    layer: _Layer
    site: Site = Field(default="resid", exclude_if=lambda site: site == "resid")
    blocks: list[CodeBlock] = []
    source: str | None = None
    """The checksum of the array of vectors. It and `fit` are set once every block is written."""
    fit: ReconstructionMetrics | None = None

    @property
    def activation_key(self) -> ActivationKey:
        return ActivationKey(self.tokens, self.layer, self.site)

    @property
    def path(self) -> str:
        return (
            f"codes/{get_hook_name(self.layer, self.site)}.{get_choice_group_name(self.tokens)}.{self.fingerprint[:12]}"
        )

    @property
    def prompts(self) -> int:
        return self.blocks[-1].prompts if self.blocks else 0

    @property
    def rows(self) -> int:
        return self.blocks[-1].rows if self.blocks else 0

    @property
    def entries(self) -> int:
        return self.blocks[-1].entries if self.blocks else 0

    @property
    def group(self) -> GroupSpec:
        return GroupSpec(self.path, (self.rows, self.features))

    def get_array_specs(self) -> list[ArraySpec]:
        return [
            ArraySpec(f"{self.path}/data", (self.entries,), _NUMBER_CHUNK_ROWS, "float32", ("entry",)),
            ArraySpec(f"{self.path}/indices", (self.entries,), _NUMBER_CHUNK_ROWS, "int32", ("entry",)),
            ArraySpec(f"{self.path}/indptr", (self.rows + 1,), _NUMBER_CHUNK_ROWS, "int64", ("boundary",)),
            ArraySpec(f"{self.path}/fit", (self.rows, 2), _NUMBER_CHUNK_ROWS, "float32", ("row", "measure")),
        ]

    def get_node_specs(self) -> list[NodeSpec]:
        return [self.group, *self.get_array_specs()]

    def describe(self) -> dict[str, Any]:
        values = {
            name: getattr(self, name) for name in ("layer", "site", "tokens", "sae", "features", "neuronpedia_id")
        }
        return values | (self.fit.model_dump() if self.fit else dict.fromkeys(ReconstructionMetrics.model_fields))

    def get_warnings(self) -> list[str]:
        """The notes for every result that is computed from these codes."""
        if self.fit is None or not self.fit.poor:
            return []
        return [
            f"SAE {self.sae} fits layer {self.layer} poorly (cosine {self.fit.cosine:.2f}, relative error "
            f"{self.fit.relative_error:.2f}, {self.fit.active_features:,.1f} active features). Its codes may mean "
            "little: check that it was trained on this model and on prompts formatted like these."
        ]


class Manifest(BaseModel):
    """An optional key is not serialized at its default, so that an earlier version's manifest keeps its checksum."""

    format: int = FORMAT_VERSION
    prompts: int = Field(ge=1, le=limits.MAX_PROMPTS)
    width: int = Field(ge=1, le=limits.MAX_WIDTH)
    window_rows: int = Field(ge=1, le=limits.MAX_WINDOW_ROWS)
    vectors: dict[_TokenChoice, _Layers] = Field(max_length=64)
    """For each token choice, the stored layers of the residual stream."""
    components: dict[
        Literal["attn", "mlp", "heads"], Annotated[dict[_TokenChoice, _BlockLayers], Field(min_length=1, max_length=64)]
    ] = Field(default={}, exclude_if=lambda components: not components)
    """The same as `vectors`, for each other site."""
    heads: HeadShape | None = Field(default=None, exclude_if=lambda heads: heads is None)
    columns: list[str] = Field(min_length=2, max_length=limits.MAX_COLUMNS)
    token_count: int = Field(default=0, ge=0, le=limits.MAX_TOKENS)
    """Tokens in all prompts, or 0 for imported vectors."""
    token_rows: int = Field(default=0, ge=0, le=limits.MAX_TOKENS)
    """Rows in each array of `vectors/all`."""
    additions: list[int] = [0]
    """The row at which the capture, and each append to it, began."""
    provenance: dict[str, Any] = {}
    options: dict[str, Any] = {}
    table_checksums: dict[str, str] = {}
    site_checksums: dict[str, str] | None = None
    """Set once every window is committed."""
    codes: list[CodeSet] = []
    generated: GenerationSpec | None = Field(default=None, exclude_if=lambda generated: generated is None)
    measures: list[MeasureColumn] = Field(default=[], max_length=5, exclude_if=lambda measures: not measures)
    """The columns that the model fills."""
    target_column: str | None = Field(default=None, exclude_if=lambda column: column is None)
    """The column, or the field in one, whose answers `target_logprob` and `target_correct` describe."""
    compressor: Compressor = Field(default="zstd", exclude_if=lambda compressor: compressor == "zstd")
    """The Blosc compressor of the arrays in `array_keys`."""
    window_hash: HashAlgorithm = Field(default="sha256", exclude_if=lambda algorithm: algorithm == "sha256")
    """The hash algorithm of the checksums in commit records."""
    mean_excludes: Literal["bos", "first"] = Field(default="bos", exclude_if=lambda token: token == "bos")
    """The token that `mean` vectors leave out: every prompt's first, or the first only if it is BOS."""
    chat_time: str | None = Field(default=None, exclude_if=lambda time: time is None)
    """The ISO 8601 time at which prompts are rendered, if the chat template uses the current time."""

    @field_validator("chat_time")
    @classmethod
    def _validate_chat_time(cls, time: str | None) -> str | None:
        if time is not None:
            datetime.fromisoformat(time)
        return time

    @classmethod
    def from_document(cls, document: Any, name: str) -> Manifest:
        try:
            version = document["format"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{name} has format version {version}, and this basinscope reads up to {FORMAT_VERSION}. "
                    "Upgrade basinscope."
                )
            manifest = cls.model_validate(document)
            verify_checksum(document)
            if manifest.columns[:2] != ["id", "text"]:
                raise ValueError("its columns do not start with id and text")
            if not manifest.sites:
                raise ValueError("it lists no vectors")
            if "heads" in manifest.sites and not (manifest.heads and manifest.get_width("heads") <= limits.MAX_WIDTH):
                raise ValueError("the shape of its heads is missing or too large")
            return manifest
        except InputError:
            raise
        except ValidationError as error:
            first_error = error.errors()[0]
            cause = f"{first_error['loc'][0]}: {first_error['msg']}"
        except (KeyError, TypeError, ValueError) as error:
            cause = str(error)
        raise DamagedStoreError(f"The manifest of {name} is corrupt ({cause}). Get a fresh copy of the store.")

    def to_document(self) -> dict[str, Any]:
        return add_checksum(self.model_dump())

    @property
    def has_legacy_mean(self) -> bool:
        """Whether captured `mean` vectors include a first token that is not BOS, as in formats 1 and 2."""
        return "mean" in self.token_choices and self.mean_excludes == "bos" and bool(self.token_count)

    def get_warnings(self, token_choice: str) -> list[str]:
        """The notes for every result that is computed from vectors of `token_choice`."""
        if token_choice != "mean" or not self.has_legacy_mean:
            return []
        return [
            "These mean vectors come from an earlier release and include each prompt's first token unless it is BOS. "
            "That token's state dominates the mean, so if the tokenizer adds no BOS, capture again with --overwrite."
        ]

    @property
    def window_count(self) -> int:
        return -(-self.prompts // self.window_rows)

    def get_window_rows(self, window: int) -> range:
        return range(window * self.window_rows, min((window + 1) * self.window_rows, self.prompts))

    @property
    def activation_keys(self) -> list[ActivationKey]:
        return [
            ActivationKey(tokens, layer, site)
            for site in self.sites
            for tokens, layers in self.get_site_layers(site).items()
            for layer in layers
        ]

    @property
    def sites(self) -> list[Site]:
        """The stored sites, with the default first."""
        return [site for site in SITE_COMPONENTS if self.get_site_layers(site)]

    def get_site_layers(self, site: Site) -> dict[str, list[Layer]]:
        """The layers of each token choice that is stored for `site`, with the default choice first."""
        layers = self.vectors if site == "resid" else self.components.get(site, {})
        return {choice: list(layers[choice]) for choice in _sort_token_choices(layers)}

    def get_width(self, site: Site) -> int:
        return self.heads.count * self.heads.width if site == "heads" and self.heads else self.width

    @property
    def generation_keys(self) -> list[GenerationKey]:
        if self.generated is None:
            return []
        return [GenerationKey("ids"), GenerationKey("text"), *map(GenerationKey, self.generated.layers)]

    @property
    def measure_keys(self) -> list[MeasureKey]:
        return list(map(MeasureKey, self.measures))

    @property
    def captured_columns(self) -> list[str]:
        return [*self.columns, *self.measures]

    @property
    def array_keys(self) -> list[ArrayKey]:
        return [*self.activation_keys, *self.generation_keys, *self.measure_keys]

    @property
    def token_choices(self) -> list[str]:
        """The stored token choices, with the default first."""
        return _sort_token_choices(set(self.vectors).union(*self.components.values()))

    @property
    def layers(self) -> list[Layer]:
        return sorted({key.layer for key in self.activation_keys}, key=get_layer_depth)

    def get_column_path(self, index: int) -> str:
        """A column's name is its array's name only if that is safe on every file system."""
        name = self.columns[index]
        is_safe = re.fullmatch(r"(?!prompt$|con$|prn$|aux$|nul$|com\d$|lpt\d$)[a-z][a-z0-9_]{0,63}", name)
        return f"prompts/{name}" if is_safe else f"prompts/column-{index}"

    def get_array_spec(self, key: ArrayKey) -> ArraySpec:
        match key:
            case MeasureKey(column):
                dtype: Literal["string", "float32"] = "string" if column == "top_token" else "float32"
                spec = ArraySpec(key.path, (self.prompts,), self.window_rows, dtype, ("prompt",))
            case GenerationKey():
                spec = self._create_generation_spec(key)
            case ActivationKey():
                spec = self._create_activation_spec(key)
        return replace(spec, compressor=self.compressor)

    def _create_activation_spec(self, key: ActivationKey) -> ArraySpec:
        # xarray requires one length for each dimension name in a group.
        width, dimension = self.get_width(key.site), "head_hidden" if key.site == "heads" else "hidden"
        if key.tokens == "all":
            return ArraySpec(key.path, (self.token_rows, width), TOKEN_CHUNK_ROWS, "float32", ("row", dimension))
        return ArraySpec(key.path, (self.prompts, width), self.window_rows, "float32", ("prompt", dimension))

    def _create_generation_spec(self, key: GenerationKey) -> ArraySpec:
        assert self.generated is not None
        shape, dimensions = (self.prompts, self.generated.steps, self.width), ("prompt", "step", "hidden")
        if key.content == "text":
            return ArraySpec(key.path, shape[:1], self.window_rows, "string", dimensions[:1])
        if key.content == "ids":
            return ArraySpec(key.path, shape[:2], self.window_rows, "int32", dimensions[:2])
        max_chunk_rows = 1 << (_TRAJECTORY_CHUNK_VALUES // math.prod(shape[1:]) // 2).bit_length()
        return ArraySpec(key.path, shape, math.gcd(max_chunk_rows, self.window_rows), "float32", dimensions)

    @property
    def commits_spec(self) -> ArraySpec:
        return ArraySpec("commits", (self.window_count,), 1, "string", ("window",))

    def get_table_specs(self) -> dict[str, ArraySpec]:
        """The arrays that are known before the model runs."""
        return {spec.path: spec for spec in self._iterate_table_specs()}

    def _iterate_table_specs(self) -> Iterator[ArraySpec]:
        count = self.prompts
        for index in range(len(self.columns)):
            yield ArraySpec(self.get_column_path(index), (count,), _TEXT_CHUNK_ROWS, "string", ("prompt",))
        if self.token_count:
            yield ArraySpec("tokens/text", (count,), _TEXT_CHUNK_ROWS, "string", ("prompt",))
            yield ArraySpec("tokens/ids", (self.token_count,), _NUMBER_CHUNK_ROWS, "int32", ("token",))
            yield ArraySpec("tokens/ends", (self.token_count,), _NUMBER_CHUNK_ROWS, "int32", ("token",))
            yield ArraySpec("tokens/offsets", (count + 1,), _NUMBER_CHUNK_ROWS, "int64", ("boundary",))
            yield ArraySpec("tokens/last_user", (count,), _NUMBER_CHUNK_ROWS, "int32", ("prompt",))
        if "all" in self.token_choices:
            yield ArraySpec(TOKEN_OFFSETS, (count, 2), _NUMBER_CHUNK_ROWS, "int64", ("prompt", "bound"))
        for choice in filter(has_stored_positions, self.token_choices):
            yield ArraySpec(get_positions_path(choice), (count, 2), _NUMBER_CHUNK_ROWS, "int32", ("prompt", "bound"))

    def get_node_specs(self) -> list[NodeSpec]:
        """Every group and array below the root, except those of the codes."""
        choice_groups = [f"vectors/{get_choice_group_name(choice)}" for choice in self.token_choices]
        groups = ["prompts", "vectors", *choice_groups, "codes"]
        if self.token_count:
            groups.append("tokens")
        if self.generated:
            groups.append("generated")
        if self.measures:
            groups.append("measures")
        # `results` holds plain files. As an empty array, it keeps Zarr readers from looking for nodes among them.
        results = ArraySpec("results", (0,), 1, "int32", ("result",))
        arrays = [
            *self.get_table_specs().values(),
            *map(self.get_array_spec, self.array_keys),
            self.commits_spec,
            results,
        ]
        return [*map(GroupSpec, groups), *arrays]


def _sort_token_choices(choices: Iterable[str]) -> list[str]:
    return sorted(choices, key=lambda choice: (choice != "last", choice == "all", choice))
