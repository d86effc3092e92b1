"""Finds the fit that `--using` names, and the stored vectors that it applies to."""

from basinscope.core.errors import InputError, format_choices
from basinscope.core.layers import LayerChoice, Site, format_layers, parse_layers
from basinscope.store.directions import Direction
from basinscope.store.fits import Fit, is_fit_file, load_fit_file, read_fit
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.schema.token_choices import parse_token_choice


def load_fit(store: StoreReader, source: StoreReader | None, name: str) -> tuple[Fit, list[str]]:
    """Return the file `name`, or that item of `source`, or else of `store`, with notes. Another model is refused."""
    owner, notes = store if source is None else source, []
    if is_fit_file(owner, name):
        if source is not None:
            raise InputError(f"{name} is a file, so it takes no --from.")
        fit = load_fit_file(store, name)
    elif (item := owner.catalog.find_fit(name)) is None:
        items = [*owner.catalog.list_items("direction"), *owner.catalog.list_items("column")]
        names = [other.name for other in items if other.kind != "column" or other.estimator]
        raise InputError(
            f"{owner.name} has no probe, direction or clusters with centroids named {name!r}. "
            + (f"Saved: {format_choices(names)}. " if names else "")
            + "Save one with analyze probe --name or analyze clusters, or pass --from."
        )
    else:
        fit, reason = read_fit(owner, item), owner.catalog.explain_outdated(item)
        fit.name = name
        if not fit.model and reason is not None:
            raise InputError(f"{name!r} is outdated, and its model was not recorded: {reason}. Save it again.")
        fit.model = fit.model or owner.catalog.describe_model()
        if not store.catalog.matches_model(item.origin.model_copy(update={"model": fit.model})):
            raise InputError(f"{name!r} was fitted on another model than that of {store.name}. Use the same model.")
        if reason is not None:
            notes.append(f"{name!r} is outdated: {reason}. It was applied as it was saved.")
        if item.is_edited:
            notes.append(f"The corrections to column {item.name!r} do not change its centroids.")
    is_foreign = source is not None or not fit.is_computed
    if is_foreign and not (fit.model.get("fingerprint") and store.provenance.get("fingerprint")):
        notes.append(f"Cannot check that {fit.name!r} is of this store's model: one of them does not record it.")
    return fit, notes


def resolve_scored_keys(
    store: StoreReader, fit: Fit, layer: LayerChoice | None, tokens: str | None, site: Site | None
) -> list[ActivationKey]:
    """The fit's own vectors, except where `layer`, `tokens` or `site` is given."""
    settings, site = fit.settings, site or fit.settings.site
    Direction(fit.name, {}, site=settings.site).require_site(site)
    stored = store.manifest.get_site_layers(site) if site in store.manifest.sites else {}
    choice = parse_token_choice(tokens or settings.tokens or next(iter(stored), "last"))
    choice = next((other for other in stored if other.casefold() == choice.casefold()), choice)
    shared_layers = [other for other in fit.layers if other in stored.get(choice, ())] or fit.layers
    if not shared_layers:
        raise InputError(f"{fit.name!r} has no array at any layer. Save it again.")
    layer = settings.layer if layer is None else layer
    if layer is None or layer == "all":
        layers = store.resolve_layers(shared_layers, layer, repr(fit.name))
    else:
        layers = parse_layers(layer, fit.layers, repr(fit.name), all_includes_embed=False)
    if missing := [other for other in layers if other not in stored.get(choice, ())]:
        options = f"--tokens {choice} --layer {format_layers(missing)}{'' if site == 'resid' else f' --site {site}'}"
        raise InputError(
            f"The store lacks the vectors that {fit.name!r} scores. Add them with capture --append {options}."
        )
    if choice == settings.tokens == "mean" and settings.has_legacy_mean != store.manifest.has_legacy_mean:
        raise InputError(
            f"Either the store's mean vectors or those of {fit.name!r} include the first token, as in an earlier "
            "release. Capture that store again."
        )
    return [ActivationKey(choice, other, site) for other in layers]
