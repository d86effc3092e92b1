"""Which checkpoints and SAE directories load, and how their weights are fingerprinted."""

import hashlib
import json
import os
import shutil
import threading

import pytest
from sae_lens.training.activation_scaler import ActivationScaler

import basinscope
from basinscope import InputError
from basinscope.model import checkpoint as checkpoint_module
from basinscope.model.checkpoint import Checkpoint, compute_file_digest
from basinscope.sae import find_sae
from tests.support.tiny_models import WIDTH, create_byte_tokenizer
from tests.support.tiny_saes import save_sae


@pytest.fixture
def model_directory(tmp_path, llama):
    return shutil.copytree(llama.name, tmp_path / "model")


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("filename", "values", "message"),
    [
        ("adapter_config.json", {"peft_type": "LORA"}, "PEFT adapter beside its weights"),
        ("config.json", {"model_type": "qwen4", "hc_count": 4}, r"4 parallel residual streams \(hc_count\)"),
        ("config.json", {"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "not a causal language model"),
        ("config.json", {"model_type": "t5", "is_encoder_decoder": True}, "not a causal language model"),
    ],
)
def test_dry_run_and_capture_refuse_the_same_models(
    tmp_path, prompts, model_directory, filename, values, message, dry_run
):
    (model_directory / filename).write_text(json.dumps(values))
    with pytest.raises(InputError, match=message):
        basinscope.capture_prompts(prompts, model_directory, tmp_path / "s", dry_run=dry_run)


def test_a_model_with_custom_code_requires_trust_remote_code(model_directory):
    update_json(model_directory / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.CustomConfig"})
    with pytest.raises(InputError, match=r"runs its own code.*trust_remote_code"):
        basinscope.load_model(model_directory)


def test_load_weights_creates_the_engine_once(llama):
    model = basinscope.load_model(llama.name)
    model.load_weights()
    engine = vars(model)["engine"]
    model.load_weights()
    assert model.engine is engine


def test_a_dry_run_reads_a_tokenizer_without_tokenizer_json(tmp_path, prompts, model_directory):
    (model_directory / "tokenizer.json").unlink()
    create_byte_tokenizer().backend_tokenizer.model.save(str(model_directory))
    (model_directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    summary = basinscope.capture_prompts(prompts, model_directory, dry_run=True).summary
    assert summary["tokens"] == prompts["text"].str.len().sum()


def test_the_fingerprint_covers_the_weight_file_that_the_config_names(model_directory):
    update_json(model_directory / "config.json", transformers_weights="tuned.safetensors")
    fingerprints = set()
    for content in b"first", b"second":
        (model_directory / "tuned.safetensors").write_bytes(content)
        fingerprints.add(Checkpoint(model_directory, None).compute_weights_fingerprint())
    assert len(fingerprints) == 2


def test_a_file_in_a_xet_cache_is_identified_without_being_read(tmp_path, monkeypatch):
    expected, xet_path = hashlib.sha256(b"weights").hexdigest(), tmp_path / "blobs" / "ab" / ("ab" * 32)
    link = tmp_path / "models--a--b" / "snapshots" / "commit" / "model.safetensors"
    blob = tmp_path / "models--a--b" / "blobs" / expected
    for path in xet_path, link, blob:
        path.parent.mkdir(parents=True)
    xet_path.write_bytes(b"weights")
    blob.symlink_to(os.path.relpath(xet_path, blob.parent))
    link.symlink_to(os.path.relpath(blob, link.parent))
    monkeypatch.setattr(hashlib, "file_digest", None)
    assert compute_file_digest(link) == expected


def test_a_large_local_file_is_read_again_only_after_a_write(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_module, "_MIN_CACHED_DIGEST_BYTES", 1)
    (path := tmp_path / "weights").write_bytes(b"one")
    compute_file_digest(path)
    with monkeypatch.context() as patch:
        patch.setattr(hashlib, "file_digest", None)
        assert compute_file_digest(path) == hashlib.sha256(b"one").hexdigest()
    status = path.stat()
    path.write_bytes(b"two")
    while path.stat().st_ctime_ns == status.st_ctime_ns or path.stat().st_mtime_ns != status.st_mtime_ns:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compute_file_digest(path) == hashlib.sha256(b"two").hexdigest()


def test_shards_download_in_parallel(tmp_path, monkeypatch):
    snapshot, barrier = tmp_path / "commit", threading.Barrier(3, timeout=20)
    snapshot.mkdir()
    shard_names = [f"shard-{index}" for index in range(barrier.parties)]
    index = {"weight_map": dict(zip("abc", shard_names, strict=True))}
    files = {"config.json": "{}", "model.safetensors.index.json": json.dumps(index)} | {
        name: name for name in shard_names
    }

    def download(_, filename, revision):
        if filename not in files:
            raise FileNotFoundError(filename)
        if filename in shard_names:
            barrier.wait()
        (snapshot / filename).write_text(files[filename])
        return snapshot / filename

    monkeypatch.setattr(checkpoint_module, "hf_hub_download", download)
    digests = "".join(hashlib.sha256(name.encode()).hexdigest() for name in shard_names)
    assert Checkpoint("owner/model", None).compute_weights_fingerprint() == hashlib.sha256(digests.encode()).hexdigest()


def test_an_sae_training_checkpoint_is_refused_before_the_capture(tmp_path, prompts, llama):
    save_sae(tmp_path / "sae")
    ActivationScaler().save(str(tmp_path / "sae" / "activation_scaler.json"))
    assert find_sae(tmp_path / "sae").layer == 1
    ActivationScaler(scaling_factor=0.4).save(str(tmp_path / "sae" / "activation_scaler.json"))
    with pytest.raises(InputError, match=r"training checkpoint.*activation_scaler\.json"):
        basinscope.capture_prompts(prompts, llama, tmp_path / "s", sae=tmp_path / "sae")
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation_fn_str": "tanh-relu"}, "activation function 'tanh-relu'"),
        ({"activation_fn_str": "topk"}, "activation function 'topk'"),
        ({"normalize_activations": True}, "expected_average_only_in"),
        ({"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 3}}, None),
        ({"activation_fn_str": "relu"}, None),
    ],
)
def test_an_old_sae_config_is_refused_if_a_setting_would_be_ignored(tmp_path, settings, message):
    sae = save_sae(tmp_path, "standard")
    config = {"d_in": WIDTH, "d_sae": sae.cfg.d_sae, "dtype": "float32", "hook_name": "blocks.1.hook_resid_post"}
    (tmp_path / "cfg.json").write_text(json.dumps(config | settings))
    if message:
        with pytest.raises(InputError, match=message):
            find_sae(tmp_path)
    else:
        assert find_sae(tmp_path).architecture == {"relu": "standard", "topk": "topk"}[settings["activation_fn_str"]]
