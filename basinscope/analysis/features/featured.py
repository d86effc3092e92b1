"""Selects the features that the report embeds and that `inject lens --sae` reads by default."""

import pandas as pd

from basinscope.store.reader import StoreReader

MAX_FEATURED = 200
_MAX_FREQUENCY = 0.5


def select_featured_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Take each group's best separator in turn. Without any, take the selective features of largest mean first."""
    order = rows.assign(is_dense=rows["frequency"] > _MAX_FREQUENCY)
    order = order.sort_values(["is_dense", "mean"], ascending=[True, False], kind="stable")
    if "auc" in rows:
        order = order.sort_values("auc", ascending=False, kind="stable")
        order = order.assign(group_rank=order.groupby("separates").cumcount()).sort_values("group_rank", kind="stable")
    return order[rows.columns].head(MAX_FEATURED)


def describe_featured_features(rows: pd.DataFrame, column: str | None) -> str:
    """The rule of `select_featured_rows`, as a noun phrase."""
    if "auc" in rows:
        return f"those of highest AUC for each value of {column}, in turn"
    return "those of largest mean activation, with any that are active on most prompts last"


def list_featured_features(store: StoreReader, sae_fingerprint: str) -> list[int]:
    """Return the featured features of every current `sae atlas` result of this SAE."""
    features = (
        feature
        for result in store.results.list_current_results()
        if result.method == "atlas" and result.summary.get("sae_fingerprint") == sae_fingerprint
        for feature in result.summary["featured"]
    )
    return list(dict.fromkeys(features))
