"""`--tokens mean` leaves out the first token, and stores that include it are marked and never extended."""

import pandas as pd
import pytest

import basinscope
from basinscope import InputError
from basinscope.injection.replay import measure_replay_error
from basinscope.store.opening import open_store
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.tokens import TokenTable
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.tiny_models import BOS, save_checkpoint

TEXTS = ["x", "ab", "a longer prompt"]


@pytest.fixture(scope="module")
def model_without_bos(tmp_path_factory):
    return basinscope.load_model(save_checkpoint("gpt2", tmp_path_factory.mktemp("model"), post_template="$A"))


def capture_means(texts, model, output_directory, **options):
    basinscope.capture_prompts(pd.DataFrame({"text": texts}), model, output_directory, tokens="mean", **options)
    return open_store(output_directory)


def capture_legacy_means(model, output_directory):
    """Write a store as release 0.2.1 did: format 1, with a mean that leaves out only BOS."""
    create_layout = StoreLayout.create

    def get_positions(tokens, choice, row, *_):
        ids = tokens.get_ids(row)
        return [range(int(ids[0] == BOS), len(ids))]

    def create_legacy_layout(*arguments, **fields):
        return create_layout(*arguments, **fields | {"mean_excludes": "bos", "window_hash": "sha256", "format": 1})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TokenTable, "get_positions", get_positions)
        patch.setattr(StoreLayout, "create", create_legacy_layout)
        store = capture_means(TEXTS, model, output_directory)
    assert store.manifest.format == 1
    return store


def test_mean_excludes_the_first_token_unless_it_is_the_only_one(tmp_path, model_without_bos):
    store, reference = capture_means(TEXTS, model_without_bos, tmp_path / "s"), ReferenceModel(model_without_bos.name)
    single, *longer = (reference.compute_states(store.tokens.get_ids(row))[2] for row in range(len(TEXTS)))
    expected = [single[0], *(states[1:].mean(axis=0) for states in longer)]
    assert compute_relative_error(store.read_vectors(2), expected) < 1e-4
    assert basinscope.info(store).summary["notes"] == []
    assert measure_replay_error(store, model_without_bos, store.resolve_activation_key(2, "mean")) < 1e-4


def test_info_brackets_the_tokens_of_the_mean(tmp_path, model_without_bos):
    assert basinscope.info(capture_means(["abc"], model_without_bos, tmp_path / "s")).summary["example_mean"] == "a⟦bc⟧"


@pytest.mark.parametrize("options", [{}, {"append": True}])
def test_legacy_means_are_marked_replayed_and_never_extended(tmp_path, model_without_bos, options):
    store = capture_legacy_means(model_without_bos, tmp_path / "s")
    assert "first token" in basinscope.info(store).summary["notes"][0]
    assert measure_replay_error(store, model_without_bos, store.resolve_activation_key(2, "mean")) < 1e-4
    with pytest.raises(InputError, match=r"mean vectors.*first token.*`overwrite`"):
        capture_means(["new"] if options else TEXTS, model_without_bos, tmp_path / "s", **options)
    replaced = capture_means(TEXTS, model_without_bos, tmp_path / "s", overwrite=True)
    assert not replaced.manifest.has_legacy_mean


def test_legacy_means_after_bos_are_extended(tmp_path, llama):
    capture_legacy_means(llama, tmp_path / "s")
    appended = capture_means(["new"], llama, tmp_path / "s", append=True)
    expected = capture_means([*TEXTS, "new"], llama, tmp_path / "expected")
    assert compute_relative_error(appended.read_vectors(2), expected.read_vectors(2)) < 1e-4
    assert not appended.manifest.has_legacy_mean


def test_pack_preserves_which_token_the_mean_excludes(tmp_path, model_without_bos):
    current = capture_means(TEXTS, model_without_bos, tmp_path / "current")
    legacy = capture_legacy_means(model_without_bos, tmp_path / "legacy")
    for store, expected in (current, "first"), (legacy, "bos"):
        basinscope.pack(store, tmp_path / f"{expected}.zip", where="id=2")
        packed = open_store(tmp_path / f"{expected}.zip")
        assert packed.manifest.mean_excludes == expected
        assert measure_replay_error(packed, model_without_bos, packed.resolve_activation_key(2, "mean")) < 1e-4
