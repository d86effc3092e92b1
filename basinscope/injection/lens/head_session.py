"""A session for the logit lens, which needs the model's final norm and output head, and none of its blocks."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from basinscope.core.errors import InputError
from basinscope.core.result import Result
from basinscope.injection.replay import check_model, is_imported
from basinscope.injection.session import InjectionContext, InjectionSession

if TYPE_CHECKING:
    from basinscope.model.loading import Model


class HeadSession(InjectionSession):
    """It cannot replay prompts, so it compares the model's files with the store's provenance instead."""

    loads_blocks = False

    def _check_model(self, model: Model) -> None:
        stored = self.store.provenance
        provenance = model.get_provenance(download=False)
        # A directory that lacks some shards has no fingerprint, but its other files can be compared.
        is_complete = not model.checkpoint.list_missing_shards()
        check_model(self.store, model, provenance["fingerprint"] if is_complete else stored.get("fingerprint"))
        for name in () if is_imported(self.store) else ("config", "tokenizer"):
            if stored.get(key := f"{name}_fingerprint") not in (None, provenance[key]):
                raise InputError(
                    f"The {name} of {model.name!r} differs from the one that the store was captured with. Use the "
                    "model and revision that info shows, or capture again with this one."
                )


class HeadContext(InjectionContext):
    def compute_result(self, compute: Callable[[], Result]) -> Result:
        self.check_inputs()
        model, result = self.session.model, compute()
        result.summary |= {"dtype": model.dtype, "replay_error": None}
        if not is_imported(self.session.store):
            missing_count = len(model.checkpoint.list_missing_shards())
            checked = (
                "The model's config and tokenizer match the store's. Its weights are not verified, since its "
                f"directory lacks {missing_count} shard(s)."
                if missing_count
                else "The model's weights, config and tokenizer match the store's."
            )
            result.summary["notes"].append(f"The logit lens runs no block, so no prompt was replayed. {checked}")
        return result
