"""The setup that every steering method shares: it resolves directions and layers, and holds the trial runner."""

from typing import get_args

import numpy as np

from basinscope.core.errors import InputError
from basinscope.core.layers import EMBED, Layer, LayerChoice, Site, parse_layers
from basinscope.core.types import ReadLocation
from basinscope.injection.metrics import MetricSpec
from basinscope.injection.session import InjectionSession
from basinscope.injection.steering.context import SteeringContext
from basinscope.injection.steering.positions import parse_steered_tokens
from basinscope.injection.steering.prompts import SteeringPrompts, Texts
from basinscope.injection.steering.trials import TrialRunner
from basinscope.prompts.selection import RowCondition
from basinscope.prompts.table import PromptSource
from basinscope.store.directions import Direction, DirectionSource, find_direction
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.schema.token_choices import get_span_column


class SteeringExperiment:
    """Resolves directions and layers without the model, and records them for the result. `trials` runs the model."""

    def __init__(
        self,
        prompts: SteeringPrompts,
        metric: MetricSpec,
        read_at: ReadLocation,
        relative: bool,
        at: str = "once",
    ) -> None:
        if read_at not in get_args(ReadLocation):
            raise InputError(f"--read-at must be output or input, not {read_at!r}.")
        self.trials = TrialRunner.create(prompts, metric, relative, at)
        self.store, self._read_at = prompts.session.store, read_at
        self._directions, self.notes, self._steered_layers = list[Direction](), list(prompts.notes), set[Layer]()

    @classmethod
    def from_options(
        cls,
        session: InjectionSession,
        texts: Texts,
        prompt_file: PromptSource | None,
        text_column: str | None,
        where: RowCondition | None,
        raw: bool,
        metric: MetricSpec,
        at: str,
        read_at: ReadLocation,
        relative: bool,
    ) -> SteeringExperiment:
        """If the metric or `at` names a column, the prompts default to all of the store's."""
        span_column = get_span_column(at := parse_steered_tokens(at))
        reads_columns = bool(metric.columns or span_column)
        prompts = SteeringPrompts(session, texts, prompt_file, text_column, where, raw, default_to_store=reads_columns)
        if span_column:
            prompts.require_columns(span_column)
        return cls(prompts, metric, read_at, relative, at)

    def resolve_direction(self, source: DirectionSource, site: Site | None = "resid") -> Direction:
        """Raise unless the direction has the coordinates of `site`. None accepts any site."""
        direction = find_direction(self.store, source, site)
        if self._read_at == "input" and direction.site != "resid":
            raise InputError(
                f"--read-at input applies to the residual stream, and direction {direction.name!r} is of --site "
                f"{direction.site}. Omit it."
            )
        self._directions.append(direction)
        return direction

    def resolve_steered_direction(self, source: DirectionSource) -> Direction:
        """Resolve a direction of any site, and make `trials` steer at that site."""
        direction = self.resolve_direction(source, None)
        if (first := self._directions[0]).site != direction.site:
            raise InputError(
                f"Direction {first.name!r} is of site {first.site}, and {direction.name!r} of {direction.site}. "
                "Select directions of one site with --direction."
            )
        self.trials.component = direction.component
        return direction

    def resolve_layers(self, choice: LayerChoice | None, *directions: Direction, option: str = "--layer") -> list[int]:
        """Return the blocks to steer. `all` selects those for which every direction has a vector."""
        blocks = range(max([self.store.block_count, *(len(direction.vectors) - 1 for direction in directions)]))
        supported_blocks = [
            block for block in blocks if all(self._get_source_layer(block) in d.vectors for d in directions)
        ]
        if choice is None:
            layers = self.store.resolve_layers(supported_blocks or blocks, None, "")
            if len(supported_blocks) > 1:
                self.notes.append(f"Used layer {layers[0]}, nearest two thirds of the depth. {option} selects another.")
        else:
            is_all = isinstance(choice, str) and choice.strip().lower() == "all"
            available = supported_blocks if is_all and supported_blocks else blocks
            layers = parse_layers(choice, available, "the model", all_includes_embed=False)
        self._steered_layers.update(layers)
        return list(map(int, layers))

    def resolve_unit_vectors(self, direction: Direction, choice: LayerChoice | None) -> dict[int, np.ndarray]:
        """Return the direction's unit vector for each block that `choice` selects."""
        return {layer: self.get_unit_vector(direction, layer) for layer in self.resolve_layers(choice, direction)}

    def resolve_shared_vectors(
        self, direction: Direction, choice: LayerChoice | None, direction_layer: int | None
    ) -> dict[int, np.ndarray]:
        """Like `resolve_unit_vectors`, but every block gets the vector of `direction_layer`, unless that is None."""
        if direction_layer is None:
            return self.resolve_unit_vectors(direction, choice)
        direction.require_site("resid")  # a vector of one layer's heads has no meaning in another layer's
        (source_layer,) = self.resolve_layers(direction_layer, direction, option="--direction-layer")
        layers = self.resolve_layers(source_layer if choice is None else choice)
        return dict.fromkeys(layers, self.get_unit_vector(direction, source_layer))

    def get_unit_vector(self, direction: Direction, layer: int) -> np.ndarray:
        return direction.get_unit_vector(self._get_source_layer(layer))

    def read_calibration(self, direction: Direction, layer: int) -> list[np.ndarray]:
        """Return the activations of the direction's `toward` and `away` groups, for steering block `layer`."""
        return direction.compute_calibration(self.store, self._get_source_layer(layer))

    def find_stored_states(self, direction: Direction, layer: int) -> ActivationKey | None:
        """Return the array in the space of the vector that steers block `layer`, or None if it is not stored."""
        location, tokens = (self._get_source_layer(layer), direction.site), direction.groups.get("tokens")
        keys = (key for key in self.store.manifest.activation_keys if (key.layer, key.site) == location)
        return next((key for key in keys if tokens in (None, key.tokens)), None)

    def _get_source_layer(self, layer: int) -> Layer:
        """Return the layer whose vector of a direction steers block `layer`."""
        return layer if self._read_at == "output" else layer - 1 if layer else EMBED

    def create_context(self) -> SteeringContext:
        """Call it after the directions and layers are resolved."""
        store, trials, default_key = self.store, self.trials, self.store.resolve_activation_key(None, None, None)
        other_layers = self._steered_layers - {default_key.layer}
        keys = [
            default_key,
            *(key for key in store.resolve_activation_keys("all", None, None) if key.layer in other_layers),
        ]
        cache, session = store.results if trials.metric.is_cacheable else None, trials.prompts.session
        return SteeringContext(
            cache, keys, session, trials.check_inputs, trials, self._directions, self._read_at, self.notes
        )
