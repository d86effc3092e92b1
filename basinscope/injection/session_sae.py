"""An SAE that is validated against a session's store and model."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from basinscope.core.errors import InputError
from basinscope.core.hook_point import SITE_COMPONENTS, Component
from basinscope.core.layers import LayerChoice, get_layer_depth
from basinscope.injection.replay import is_imported
from basinscope.injection.session import InjectionSession
from basinscope.model.edits import (
    Edit,
)
from basinscope.sae import find_sae
from basinscope.store.schema.manifest import ActivationKey

if TYPE_CHECKING:
    from basinscope.sae.encoder import SaeEncoder


class SessionSae:
    """Checks at once that the SAE fits the model and the store's feature indices, and loads it on first use."""

    def __init__(self, session: InjectionSession, name: str | os.PathLike[str], allow_other_model: bool) -> None:
        self.session, self.files = session, find_sae(name)
        store, files = session.store, self.files
        width = store.get_width(store.resolve_site("heads")) if files.site == "heads" else store.width
        files.require_compatible(width, store.provenance, allow_other_model=allow_other_model)
        if any(files.has_name_collision(codes.sae, codes.layer, codes.fingerprint) for codes in store.manifest.codes):
            raise InputError(
                f"The store's codes come from another SAE named {files.name!r}, so their feature indices differ. "
                "Run `sae encode --overwrite`, or rename this SAE's directory."
            )
        if is_imported(store):
            provenance = session.describe_model()["provenance"]
            files.require_compatible(width, provenance, allow_other_model=allow_other_model)
        else:
            files.require_bos(store.tokens, store.manifest.options)

    @property
    def component(self) -> Component:
        return SITE_COMPONENTS[self.files.site]

    @cached_property
    def encoder(self) -> SaeEncoder:
        """First access it after the model has run, so that the model's weights get the device's memory first."""
        return self.files.load(self.session.model.device)

    def create_edit(self, features: Sequence[int], value: float, position: int, *, onward: bool = False) -> Edit:
        from basinscope.sae.encoder import SetFeaturesEdit

        indices = np.array(features, int)
        options: dict[str, Any] = {"position": position, "onward": onward, "component": self.component}
        return SetFeaturesEdit(self.files.layer, self.encoder, indices, value, **options)

    def check_features(self, features: Sequence[int]) -> None:
        files = self.files
        if invalid := [feature for feature in features if not 0 <= feature < files.features]:
            raise InputError(f"Feature {invalid[0]} is out of range: SAE {files.name!r} has 0 to {files.features - 1}.")

    def compute_decoder_norms(self, features: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.compute_decoder_rows(features), axis=1)

    def compute_decoder_rows(self, features: np.ndarray) -> np.ndarray:
        """Return the edit that changes each feature's activation by 1, up to a factor that all share."""
        import torch

        state, compute_shift = torch.linspace(-1, 1, self.files.width)[None], self.encoder.compute_shift
        with torch.inference_mode():
            shifts = [compute_shift(state, row, 1.0) - compute_shift(state, row, 0.0) for row in features[:, None]]
            return torch.cat(shifts).cpu().numpy()

    def resolve_score_key(self, layer: LayerChoice | None) -> ActivationKey:
        """Return where scores are measured: by default the later stored layer nearest two thirds of the depth."""
        store, sae_depth = self.session.store, get_layer_depth(self.files.layer)
        key = store.resolve_activation_key(layer, None)
        later_layers = [stored for stored in store.manifest.vectors[key.tokens] if get_layer_depth(stored) > sae_depth]
        if layer is None and later_layers:
            key = store.resolve_activation_key(store.resolve_layers(later_layers, None, "")[0], None)
        if get_layer_depth(key.layer) < sae_depth:
            raise InputError(
                f"SAE {self.files.name!r} edits layer {self.files.layer}, which cannot affect layer {key.layer}. "
                "Select a later stored layer with --layer."
            )
        return key

    def list_warnings(self) -> list[str]:
        """Return the reconstruction warnings of the store's codes from this SAE, if it has any."""
        code_sets = self.session.store.manifest.codes
        return next((codes.get_warnings() for codes in code_sets if codes.fingerprint == self.files.fingerprint), [])
