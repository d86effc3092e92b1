"""Trains a TopK SAE on vectors in memory, with sae-lens's trainer."""

import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sae_lens import SAETrainer, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata

from basinscope.model.devices import use_ieee_float32

_BATCH_SIZE = 256
_LEARNING_RATE = 3e-3


@use_ieee_float32()
def train_top_k(
    vectors: np.ndarray,
    output_directory: Path,
    *,
    features: int,
    k: int,
    steps: int,
    rng: np.random.Generator,
    device: str,
    metadata: dict[str, Any],
    progress_callback: Callable[[float], None],
) -> None:
    """Train on centered vectors of unit variance, and save an SAE that reads raw vectors."""
    data, width = torch.from_numpy(vectors), vectors.shape[1]
    mean, scale = data.mean(dim=0), float(data.var(dim=0).mean().rsqrt())

    def sample_vectors(count: int) -> torch.Tensor:
        return (data[rng.integers(len(data), size=count)] - mean) * scale

    def iterate_batches() -> Iterator[torch.Tensor]:
        while True:
            progress_callback(1)
            yield sample_vectors(_BATCH_SIZE)

    config = TopKTrainingSAEConfig(d_in=width, d_sae=features, k=k, metadata=SAEMetadata(**metadata))
    sae = TopKTrainingSAE(config)
    # Features initialized near data vectors converge in hundreds of steps, not thousands.
    noise = torch.from_numpy(rng.standard_normal((features, width), dtype=np.float32))
    directions = torch.nn.functional.normalize(sample_vectors(features) + noise / 2, dim=1)
    sae.W_dec.data, sae.W_enc.data = directions, directions.T.contiguous() / 10
    trainer_config = SAETrainerConfig(
        total_training_samples=steps * _BATCH_SIZE,
        train_batch_size_samples=_BATCH_SIZE,
        lr=_LEARNING_RATE,
        lr_end=_LEARNING_RATE / 10,
        lr_decay_steps=steps // 3,
        dead_feature_window=max(50, len(data) // _BATCH_SIZE // 10),
        device=device,
    )
    with redirect_stderr(io.StringIO()), torch.enable_grad():  # the trainer's progress bar cannot be disabled
        SAETrainer(trainer_config, sae, iterate_batches()).fit()
    sae.cpu().fold_activation_norm_scaling_factor(scale)
    sae.b_dec.data += mean
    sae.save_inference_model(output_directory)
